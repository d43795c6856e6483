/* Masks and class maps cover the model's own input. These calls map them to the picture that input 0 took, as
 * deploy/vision/view.py does. */
#include "core/error.h"
#include "core/executor.h"

struct point {
    float x, y;
};

struct grid {
    int rows, columns;
};

static struct grid grid_of(const offramp_tensor *maps) {
    return (struct grid){(int)maps->shape[maps->rank - 2], (int)maps->shape[maps->rank - 1]};
}

/* The centre of a pixel of the caller's image, in the picture's pixels. */
static struct point in_picture(const struct ofr_view *view, int column, int row, int width, int height) {
    return (struct point){(column + 0.5f) * view->width / width, (row + 0.5f) * view->height / height};
}

/* A cell's centre is at its index plus a half. */
static struct point in_cells(const struct ofr_view *view, struct point at, struct grid grid) {
    const float (*matrix)[3] = view->to_input;
    return (struct point){(matrix[0][0] * at.x + matrix[0][1] * at.y + matrix[0][2]) * grid.columns,
                          (matrix[1][0] * at.x + matrix[1][1] * at.y + matrix[1][2]) * grid.rows};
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
    if (!box || check_image(pixels, width, height)) return -1;
    const struct ofr_view *view = ofr_program_of(model)->view;
    const struct grid grid = grid_of(&outputs[offramp_task_output(model, "masks")]);
    for (int row = 0; row < height; row++)
        for (int column = 0; column < width; column++) {
            const struct point at = in_picture(view, column, row, width, height);
            const int inside = at.x >= box[0] && at.y >= box[1] && at.x < box[2] && at.y < box[3];
            *pixels++ = inside && interpolate(mask, grid, in_cells(view, at, grid)) > 127.5f ? 255 : 0;
        }
    return 0;
}

int offramp_class_map(const offramp_model *model, const offramp_tensor *outputs, int32_t *classes, int width,
                      int height) {
    const int index = offramp_task_output(model, "class_map");
    if (index < 0 || check_image(classes, width, height)) return -1;
    if (!outputs || !outputs[index].data) return ofr_fail("the class map has null data; give the outputs of a run");
    const struct ofr_view *view = ofr_program_of(model)->view;
    const offramp_tensor *map = &outputs[index];
    const struct grid grid = grid_of(map);
    for (int row = 0; row < height; row++)
        for (int column = 0; column < width; column++) {
            const struct point cell = in_cells(view, in_picture(view, column, row, width, height), grid);
            const int seen = cell.x >= 0 && cell.y >= 0 && cell.x < grid.columns && cell.y < grid.rows;
            *classes++ = seen ? ((const int32_t *)map->data)[(int)cell.y * grid.columns + (int)cell.x] : -1;
        }
    return 0;
}
