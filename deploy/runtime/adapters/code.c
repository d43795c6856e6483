/* Loads a private copy of a library's checked bytes. dlopen's cache of paths then cannot hand back an earlier compile,
 * and replacing the file cannot pull the code from under a model. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/error.h"
#include "posix/files.h"

struct code {
    void *handle;   /* null unless it is loaded */
    int descriptor; /* stays open, because its number is the name by which dlopen knows the library */
};

#define SYMBOL(code, name) ((__typeof__(name) *)dlsym((code).handle, #name))

static int write_all(int descriptor, struct ofr_file file) {
    for (size_t done = 0; done < file.bytes;) {
        ssize_t written = write(descriptor, file.data + done, file.bytes - done);
        if (written < 0) return ofr_fail("cannot unpack the compiled model: %s", strerror(errno));
        done += written;
    }
    return 0;
}

static int load_code(struct code *code, struct ofr_file library) {
    char path[32];
    code->descriptor = memfd_create(OFR_LIBRARY_FILE, MFD_CLOEXEC);
    snprintf(path, sizeof path, "/proc/self/fd/%d", code->descriptor);
    if (!write_all(code->descriptor, library) && !(code->handle = dlopen(path, RTLD_NOW)))
        ofr_fail("cannot load the compiled code; is it for another architecture? (%s)", dlerror());
    if (code->handle) return 0;
    close(code->descriptor);
    return -1;
}

static void unload_code(struct code *code) {
    if (!code->handle) return;
    dlclose(code->handle);
    close(code->descriptor);
    code->handle = NULL;
}
