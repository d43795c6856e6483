/* offramp-run: runs any bundle of this architecture on .npy files, with no Python. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include <dlfcn.h>
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* The parts of the runtime that are needed before a library can be trusted. */
#include "posix/entries.c"
#include "posix/error.c"
#include "posix/files.c"
#include "posix/library.h"
#include "posix/system.c"
#include "posix/tensor.c"

#include "../examples/printable.h"
#include "folder.c"
#include "npy.c"
#include "stored.h"

static const char usage[] =
    "usage: offramp-run BUNDLE [NAME=]INPUT.npy... [options]\n"
    "\n"
    "Inputs without a NAME are taken in the model's order. With no inputs, it lists the model's.\n"
    "A bundle that takes camera frames also takes one as a raw file.\n"
    "\n"
    "  -o, --output DIR  save output_0.npy, output_1.npy, ...\n"
    "  -t, --threads N   threads to run on (1)\n"
    "  -r, --repeat N    time N more runs\n"
    "  -p, --profile     print the time of each node and layer\n"
    "  -d, --dump DIR    save every layer's tensor, for `offramp compare`\n"
    "  -s, --stream      read each frame's .npy inputs from standard input, and write its outputs to standard output\n";

struct options {
    const char *bundle, *output, *dump;
    char **inputs;
    int input_count, threads, repeat;
    bool profile, stream;
};

static struct {
    const struct ofr_program *program;
    const struct ofr_entry *entry; /* the one that runs */
    __typeof__(offramp_open) *open;
    __typeof__(offramp_close) *close;
    __typeof__(offramp_last_error) *last_error;
    __typeof__(ofr_run) *run;
    __typeof__(ofr_decode) *decode;
    __typeof__(ofr_profile) *profile;
    __typeof__(ofr_tap) *tap;
} library;

/* Each buffer has room for its port at any shape. */
static void **buffers;
static offramp_tensor *given; /* the inputs, as they were read */
static int64_t (*given_shapes)[NPY_MOST_AXES];

static struct new_folder outputs_folder, dump_folder;

static void check(int failure) {
    if (!failure) return;
    fputs("offramp-run: error: ", stderr);
    print_text(stderr, offramp_last_error());
    fputs("\n", stderr);
    folder_finish(&outputs_folder, false);
    folder_finish(&dump_folder, false);
    exit(1);
}

static void check_library(int failure) {
    if (failure) check(ofr_fail("%s", library.last_error()));
}

static void *allocate(size_t bytes) {
    void *data = ofr_allocate(bytes);
    check(!data);
    return data;
}

static int positive_number(const char *flag, const char *text) {
    char *end;
    long number = strtol(text, &end, 10);
    if (*end || number < 1 || number > INT_MAX)
        check(ofr_fail("%s takes a positive whole number, not '%s'", flag, text));
    return (int)number;
}

static struct options parse_options(int argc, char **argv) {
    static const struct option known[] = {
        {"output", required_argument, NULL, 'o'}, {"threads", required_argument, NULL, 't'},
        {"repeat", required_argument, NULL, 'r'}, {"dump", required_argument, NULL, 'd'},
        {"profile", no_argument, NULL, 'p'},      {"stream", no_argument, NULL, 's'},
        {"help", no_argument, NULL, 'h'},         {0},
    };
    struct options options = {.threads = 1};
    for (int flag; (flag = getopt_long(argc, argv, "o:t:r:d:psh", known, NULL)) != -1;) switch (flag) {
        case 'o': options.output = optarg; break;
        case 'd': options.dump = optarg; break;
        case 't': options.threads = positive_number("--threads", optarg); break;
        case 'r': options.repeat = positive_number("--repeat", optarg); break;
        case 'p': options.profile = true; break;
        case 's': options.stream = true; break;
        case 'h': fputs(usage, stdout), exit(0);
        default: fputs(usage, stderr), exit(2);
        }
    if (optind == argc) fputs(usage, stderr), exit(2);
    options.bundle = argv[optind];
    options.inputs = argv + optind + 1;
    options.input_count = argc - optind - 1;
    if (options.stream && (options.input_count || options.output || options.dump || options.repeat || options.profile))
        check(ofr_fail("--stream takes no input files, and no option but --threads"));
    return options;
}

static void *find_symbol(void *handle, const char *name) {
    void *symbol = dlsym(handle, name);
    if (!symbol) check(ofr_fail("%s", dlerror()));
    return symbol;
}

/* The dynamic linker would crash on a truncated library, so the files are checked first. */
static void load_library(const char *folder) {
    struct ofr_seal seal;
    check(ofr_check_code(folder, &seal));
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" OFR_LIBRARY_FILE, folder);
    void *handle = dlopen(path, RTLD_NOW);
    if (!handle) check(ofr_fail("cannot load the library; was it compiled for another architecture? (%s)", dlerror()));
    __typeof__(ofr_abi_version) *abi_version = dlsym(handle, "ofr_abi_version");
    int version = abi_version ? abi_version() : 1;
    if (version > OFR_ABI_VERSION)
        check(ofr_fail("%s has ABI version %d, and this runner loads up to %d; run `offramp package` on this bundle",
                       path, version, OFR_ABI_VERSION));
    if (version < 3) library.program = convert_program(find_symbol(handle, "ofr_program"), version);
    else library.program = find_symbol(handle, "ofr_table");
    check(!library.program);
    library.entry = library.program->entries;
    library.open = find_symbol(handle, "offramp_open");
    library.close = find_symbol(handle, "offramp_close");
    library.last_error = find_symbol(handle, "offramp_last_error");
    library.run = find_symbol(handle, "ofr_run");
    library.decode = dlsym(handle, "ofr_decode");
    library.profile = find_symbol(handle, "ofr_profile");
    library.tap = find_symbol(handle, "ofr_tap");
}

static offramp_tensor holding(offramp_tensor tensor, void *data) {
    tensor.data = data;
    return tensor;
}

static int port_count(void) { return library.program->input_count + library.program->output_count; }

static int entry_number(void) { return (int)(library.entry - library.program->entries); }

static void choose_entry(bool exact) {
    int entry = ofr_choose_entry(library.program, given, exact);
    check(entry < 0);
    library.entry = &library.program->entries[entry];
}

static void run_once(offramp_model *model) {
    if (library.program->context) check_library(library.decode(model, buffers, (int)given->shape[1]));
    else check_library(library.run(model, buffers, entry_number()));
}

static void list_ports(void) {
    if (library.program->entry_count > 1)
        printf("shapes %d of %d:\n", entry_number() + 1, library.program->entry_count);
    for (int i = 0; i < port_count(); i++) {
        const offramp_tensor *port = &library.entry->ports[i];
        bool is_input = i < library.program->input_count;
        printf(is_input ? "input  " : "output ");
        print_text(stdout, port->name);
        printf(": %s %s", ofr_dtypes[port->dtype].name, ofr_shape_text(port).text);
        if (is_input && library.program->defaults[i]) printf(", optional");
        if (port->scale) printf(", scale %.9g, zero point %lld", port->scale, (long long)port->zero_point);
        printf("\n");
    }
}

/* Which input `argument` is for, or -1 if it names none. A name may itself hold an equals sign. */
static int named_input(const char *argument) {
    int best = -1;
    for (int i = 0; i < library.program->input_count; i++) {
        const char *name = library.entry->ports[i].name;
        bool matches = !strncmp(argument, name, strlen(name)) && argument[strlen(name)] == '=';
        if (matches && (best < 0 || strlen(name) > strlen(library.entry->ports[best].name))) best = i;
    }
    return best;
}

static void read_array(FILE *file, const char *path, int input) {
    check(npy_read(file, path, &given[input], ofr_largest_port(library.program, input), given_shapes[input]));
}

static void read_input(const char *path, int input) {
    const size_t bytes = given[input].bytes;
    FILE *file = fopen(path, "rb");
    if (!file) check(ofr_fail("cannot read %s: %s", path, strerror(errno)));
    const char *suffix = strrchr(path, '.');
    bool raw = input == 0 && library.program->frame && !(suffix && !strcmp(suffix, ".npy"));
    if (!raw) read_array(file, path, input);
    else if (fread(buffers[input], 1, bytes, file) != bytes || fgetc(file) != EOF)
        check(ofr_fail("%s is not one frame of the bundle's format and size, which has %zu bytes", path, bytes));
    fclose(file);
}

static void read_inputs(const struct options *options) {
    const offramp_tensor *ports = library.entry->ports;
    int count = library.program->input_count;
    const char **paths = allocate(count * sizeof *paths);
    for (int i = 0; i < options->input_count; i++) {
        const char *argument = options->inputs[i];
        int named = named_input(argument), input = named < 0 ? i : named;
        if (named < 0 && strchr(argument, '=') && access(argument, F_OK))
            check(ofr_fail("the model has no input '%.*s'; run with no inputs to list them",
                           (int)strcspn(argument, "="), argument));
        if (input >= count) check(ofr_fail("%d inputs are given, and the model has %d", options->input_count, count));
        if (paths[input]) check(ofr_fail("input '%s' is given twice", ports[input].name));
        paths[input] = named < 0 ? argument : argument + strlen(ports[input].name) + 1;
    }
    for (int i = 0; i < count; i++) {
        if (paths[i]) read_input(paths[i], i);
        else if (library.program->defaults[i]) memcpy(buffers[i], library.program->defaults[i], ports[i].bytes);
        else check(ofr_fail("input '%s' is missing", ports[i].name));
    }
    free(paths);
    choose_entry(options->dump || options->profile);
}

static void print_notes(void) {
    const struct ofr_program *program = library.program;
    if (program->overflow >= 0 && *(int32_t *)buffers[program->input_count + program->overflow])
        fputs("offramp-run: note: an output was cut at its bound; compile with a larger --max-length\n", stderr);
}

static void save(struct new_folder *folder, const char *name, offramp_tensor tensor) {
    FILE *file = folder_create_file(folder, name);
    check(!file);
    npy_write(file, &tensor);
    check(folder_close_file(folder, name, file));
}

static void save_outputs(struct new_folder *folder) {
    for (int i = library.program->input_count; i < port_count(); i++) {
        char name[32];
        snprintf(name, sizeof name, "output_%d.npy", i - library.program->input_count);
        save(folder, name, holding(library.entry->ports[i], buffers[i]));
    }
}

static void save_layer(void *folder, int node_index, int layer_index, void *const *outputs) {
    const struct ofr_node *node = &library.entry->nodes[node_index];
    const struct ofr_layer *layer = &node->layers[layer_index];
    for (int slot = 0; slot < layer->output_count; slot++) {
        char name[NAME_MAX];
        snprintf(name, sizeof name, "%s.%d.%d.npy", node->name, layer_index, slot);
        save(folder, name, holding(layer->outputs[slot], outputs[slot]));
    }
}

/* With the graph beside them, the tensors can be understood away from the bundle. */
static void copy_graph(const char *bundle, struct new_folder *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" OFR_LIBRARY_FILE, folder->destination);
    if (!access(path, F_OK)) check(ofr_fail("%s holds a bundle; dump into another folder", folder->destination));
    struct ofr_file graph;
    check(ofr_map_file(bundle, OFR_GRAPH_FILE, &graph));
    FILE *file = folder_create_file(folder, OFR_GRAPH_FILE);
    check(!file);
    fwrite(graph.data, graph.bytes, 1, file);
    check(folder_close_file(folder, OFR_GRAPH_FILE, file));
    ofr_unmap_file(&graph);
}

static void stream(offramp_model *model) {
    for (int next; (next = getchar()) != EOF;) {
        /* A model with no inputs runs once for each byte. */
        if (library.program->input_count) ungetc(next, stdin);
        for (int i = 0; i < library.program->input_count; i++) read_array(stdin, "standard input", i);
        choose_entry(false);
        run_once(model);
        for (int i = library.program->input_count; i < port_count(); i++) {
            offramp_tensor output = holding(library.entry->ports[i], buffers[i]);
            npy_write(stdout, &output);
        }
        if (fflush(stdout) || ferror(stdout)) check(ofr_fail("cannot write standard output: %s", strerror(errno)));
    }
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void print_timing(offramp_model *model, int runs) {
    double *ms = allocate(runs * sizeof *ms);
    for (int run = 0; run < runs; run++) {
        int64_t start = ofr_nanoseconds();
        run_once(model);
        ms[run] = (ofr_nanoseconds() - start) / 1e6;
    }
    qsort(ms, runs, sizeof *ms, ascending);
    printf("%d runs: median %.3f ms, fastest %.3f, slowest %.3f\n", runs, ms[runs / 2], ms[0], ms[runs - 1]);
    free(ms);
}

/* getrusage would report the peak of whichever process started this one. */
static void print_peak_memory(void) {
    FILE *status = fopen("/proc/self/status", "r");
    if (!status) return;
    long kilobytes;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (sscanf(line, "VmHWM: %ld", &kilobytes) == 1)
            printf("peak resident memory: %.1f MB\n", kilobytes * 1024 / 1e6);
    fclose(status);
}

static void print_profile(offramp_model *model) {
    const struct ofr_node *first = library.entry->nodes;
    int span_count = 0;
    for (int i = 0; i < library.entry->node_count; i++) span_count += 1 + first[i].layer_count;
    struct ofr_span *spans = allocate(span_count * sizeof *spans), *span = spans;
    check_library(library.profile(model, buffers, spans, entry_number()));
    for (const struct ofr_node *node = first; node - first < library.entry->node_count; node++) {
        printf("%10.3f ms  %s (%s)\n", span++->ms, node->name, node->device == OFR_CPU ? "cpu" : "accelerator");
        for (int i = 0; i < node->layer_count; i++) {
            printf("%10.3f ms    ", span++->ms);
            print_text(stdout, node->layers[i].name);
            printf(" (%s)\n", node->layers[i].op);
        }
    }
    free(spans);
}

static void run_files(offramp_model *model, const struct options *options, double load_ms) {
    read_inputs(options);
    outputs_folder.destination = options->output;
    dump_folder.destination = options->dump;
    if (options->dump) copy_graph(options->bundle, &dump_folder);
    int64_t start = ofr_nanoseconds();
    if (options->dump) check_library(library.tap(model, buffers, save_layer, &dump_folder, entry_number()));
    else run_once(model);
    double first_ms = (ofr_nanoseconds() - start) / 1e6;
    if (options->output) save_outputs(&outputs_folder);
    check(folder_finish(&dump_folder, true) || folder_finish(&outputs_folder, true));
    print_notes();
    printf("Times are of this CPU or emulator; the accelerator is simulated on it.\n");
    printf("load: %.3f ms, first run: %.3f ms\n", load_ms, first_ms);
    if (options->repeat) print_timing(model, options->repeat);
    if (options->profile) print_profile(model);
    print_peak_memory();
}

int main(int argc, char **argv) {
    struct options options = parse_options(argc, argv);
    signal(SIGXFSZ, SIG_IGN); /* a file past its size limit is an error to report and tidy up after */
    int64_t start = ofr_nanoseconds();
    load_library(options.bundle);
    offramp_model *model = library.open(options.bundle, options.threads);
    check_library(!model);
    double load_ms = (ofr_nanoseconds() - start) / 1e6;

    buffers = allocate(port_count() * sizeof *buffers);
    given = allocate(port_count() * sizeof *given);
    given_shapes = allocate(port_count() * sizeof *given_shapes);
    for (int i = 0; i < port_count(); i++) {
        buffers[i] = allocate(ofr_largest_port(library.program, i));
        given[i] = holding(library.entry->ports[i], buffers[i]);
    }
    bool wants_a_run = options.input_count || options.output || options.dump || options.repeat || options.profile;
    if (options.stream) stream(model);
    else if (wants_a_run) run_files(model, &options, load_ms);
    else
        for (; entry_number() < library.program->entry_count; library.entry++) list_ports();
    library.close(model);
    return 0;
}
