/* Masks and class maps cover the model's own input. These calls map them to the picture that input 0 took, as
 * deploy/vision/view.py does. */
#include <stdbool.h>

#include "core/error.h"
#include "core/executor.h"

/* In results.c. */
const struct ofr_entry *ofr_entry_of(const offramp_model *model, const offramp_tensor *outputs);
const void *ofr_role_data(const offramp_model *model, const offramp_tensor *outputs, const char *role);

struct point {
    float x, y;
};

/* Where a point of the picture lies in the model's input, in fractions of that input's width and height. */
struct view {
    float matrix[2][3];             /* for (x, y, 1) */
    float left, top, right, bottom; /* the rest of the input is padding */
};

/* A bundle that takes frames gives the view as an output, since each run may choose its region. */
static int find_view(const offramp_model *model, const offramp_tensor *outputs, struct view *view) {
    const struct ofr_entry *entry = ofr_entry_of(model, outputs);
    *view = (struct view){{{1.0f / entry->picture_width, 0, 0}, {0, 1.0f / entry->picture_height, 0}}, 0, 0, 1, 1};
    if (!ofr_program_of(model)->frame) return 0;
    const struct view *given = ofr_role_data(model, outputs, "view");
    if (given) *view = *given;
    return given ? 0 : -1;
}

struct grid {
    int rows, columns;
};

static struct grid grid_of(const offramp_tensor *maps) {
    return (struct grid){(int)maps->shape[maps->rank - 2], (int)maps->shape[maps->rank - 1]};
}

/* The centre of a pixel of the caller's image, in the picture's pixels. */
static struct point in_picture(const struct ofr_entry *entry, int column, int row, int width, int height) {
    return (struct point){(column + 0.5f) * entry->picture_width / width,
                          (row + 0.5f) * entry->picture_height / height};
}

/* Returns whether the model saw that point. A cell's centre is at its index plus a half. */
static bool find_cell(const struct view *view, struct point at, struct grid grid, struct point *cell) {
    const float x = view->matrix[0][0] * at.x + view->matrix[0][1] * at.y + view->matrix[0][2];
    const float y = view->matrix[1][0] * at.x + view->matrix[1][1] * at.y + view->matrix[1][2];
    *cell = (struct point){x * grid.columns, y * grid.rows};
    const bool in_map = cell->x >= 0 && cell->y >= 0 && cell->x < grid.columns && cell->y < grid.rows;
    return in_map && x >= view->left && x <= view->right && y >= view->top && y <= view->bottom;
}

static float clamped(float x, int most) { return x > 0 ? x < most ? x : most : 0; }

static float interpolate(const uint8_t *map, struct grid grid, struct point cell) {
    const float x = clamped(cell.x - 0.5f, grid.columns - 1), y = clamped(cell.y - 0.5f, grid.rows - 1);
    const int left = (int)x, right = left + (x > left), top = (int)y, bottom = top + (y > top);
    const uint8_t *upper = map + top * grid.columns, *lower = map + bottom * grid.columns;
    const float above = upper[left] + (upper[right] - upper[left]) * (x - left);
    const float below = lower[left] + (lower[right] - lower[left]) * (x - left);
    return above + (below - above) * (y - top);
}

static int check_image(const void *pixels, int width, int height) {
    return pixels && width > 0 && height > 0 ? 0 : ofr_fail("the image is null, or has no pixels");
}

int offramp_mask(const offramp_model *model, const offramp_tensor *outputs, int detection, uint8_t *pixels, int width,
                 int height) {
    const uint8_t *mask = offramp_detection_data(model, outputs, "masks", detection);
    const float *box = mask ? offramp_detection_data(model, outputs, "boxes", detection) : NULL;
    struct view view;
    if (!box || check_image(pixels, width, height) || find_view(model, outputs, &view)) return -1;
    const struct grid grid = grid_of(&outputs[offramp_task_output(model, "masks")]);
    const struct ofr_entry *entry = ofr_entry_of(model, outputs);
    for (int row = 0; row < height; row++)
        for (int column = 0; column < width; column++) {
            struct point at = in_picture(entry, column, row, width, height), cell;
            const bool in_box = at.x >= box[0] && at.y >= box[1] && at.x < box[2] && at.y < box[3];
            *pixels++ = in_box && find_cell(&view, at, grid, &cell) && interpolate(mask, grid, cell) > 127.5f ? 255 : 0;
        }
    return 0;
}

int offramp_class_map(const offramp_model *model, const offramp_tensor *outputs, int32_t *classes, int width,
                      int height) {
    const int32_t *map = ofr_role_data(model, outputs, "class_map");
    struct view view;
    if (!map || check_image(classes, width, height) || find_view(model, outputs, &view)) return -1;
    const struct grid grid = grid_of(&outputs[offramp_task_output(model, "class_map")]);
    const struct ofr_entry *entry = ofr_entry_of(model, outputs);
    for (int row = 0; row < height; row++)
        for (int column = 0; column < width; column++) {
            struct point at = in_picture(entry, column, row, width, height), cell;
            *classes++ = find_cell(&view, at, grid, &cell) ? map[(int)cell.y * grid.columns + (int)cell.x] : -1;
        }
    return 0;
}

int offramp_picture_size(const offramp_model *model, int *width, int *height) {
    if (!model || !ofr_program_of(model)->entries->picture_width)
        return ofr_fail(
            "the bundle knows of no picture; compile it with --frame, or a --task that finds things in one");
    *width = ofr_program_of(model)->entries->picture_width;
    *height = ofr_program_of(model)->entries->picture_height;
    return 0;
}
