/* Writes files into a folder atomically: they go to a hidden folder first, and are renamed only when all are whole.
 * Each function that can fail returns -1 or NULL, with the last error set. */
#ifndef OFFRAMP_FOLDER_H
#define OFFRAMP_FOLDER_H

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

struct new_folder {
    const char *destination;
    char hidden[PATH_MAX]; /* empty until the first file is created */
    bool made_destination;
};

FILE *folder_create_file(struct new_folder *folder, const char *name);
/* Makes sure that all of it has reached the disk. */
int folder_close_file(const struct new_folder *folder, const char *name, FILE *file);
int folder_commit(struct new_folder *folder);
/* Removes whatever was not committed. */
void folder_discard(struct new_folder *folder);

#endif
