/* Writes files into a folder atomically: they go to a hidden folder first, and are renamed only when all are whole.
 * Each function that can fail returns -1 or NULL, with the last error set. */
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"

struct new_folder {
    const char *destination;
    char hidden[PATH_MAX]; /* empty until the first file is created */
    bool made_destination;
};

static int cannot_write(const struct new_folder *folder, const char *name) {
    bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
    return ofr_fail("cannot write %s/%s: %s%s", folder->destination, name, strerror(errno),
                    full ? "; free some space, or write to another disk" : "");
}

static bool join(char path[PATH_MAX], const char *folder, const char *name) {
    if (snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX) return true;
    errno = ENAMETOOLONG;
    return false;
}

static bool make_hidden(struct new_folder *folder) {
    folder->made_destination = !mkdir(folder->destination, 0777);
    if (join(folder->hidden, folder->destination, ".offramp-run-XXXXXX") && mkdtemp(folder->hidden)) return true;
    *folder->hidden = 0;
    return false;
}

FILE *folder_create_file(struct new_folder *folder, const char *name) {
    char path[PATH_MAX];
    bool ready = (*folder->hidden || make_hidden(folder)) && join(path, folder->hidden, name);
    FILE *file = ready ? fopen(path, "wb") : NULL;
    if (!file) cannot_write(folder, name);
    return file;
}

/* Makes sure that all of it has reached the disk. */
int folder_close_file(const struct new_folder *folder, const char *name, FILE *file) {
    int failure = fflush(file) || ferror(file) || fsync(fileno(file)) ? cannot_write(folder, name) : 0;
    fclose(file);
    return failure;
}

/* Empties the hidden folder, into the destination if `keep`, and removes it. */
int folder_finish(struct new_folder *folder, bool keep) {
    DIR *listing = *folder->hidden ? opendir(folder->hidden) : NULL;
    if (!listing) return keep && *folder->hidden ? cannot_write(folder, "") : 0;
    int failure = 0;
    for (struct dirent *entry; (entry = readdir(listing));) {
        char from[PATH_MAX], to[PATH_MAX];
        if (*entry->d_name == '.' || !join(from, folder->hidden, entry->d_name)) continue;
        if (keep && !failure && (!join(to, folder->destination, entry->d_name) || rename(from, to)))
            failure = cannot_write(folder, entry->d_name);
        unlink(from);
    }
    closedir(listing);
    rmdir(folder->hidden);
    if (!keep && folder->made_destination) rmdir(folder->destination);
    *folder->hidden = 0;
    return failure;
}
