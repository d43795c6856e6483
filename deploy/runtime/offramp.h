/* The C API that every bundle's deploy_lib.so exports. Link against the library, or dlopen it.
 *
 * A function that fails returns -1 or NULL, and `offramp_last_error` says why. */
#ifndef OFFRAMP_H
#define OFFRAMP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#define OFFRAMP_EXTERN extern "C"
#else
#define OFFRAMP_EXTERN
#endif

#define OFFRAMP_ABI_VERSION 1 /* adding a function does not change it */
#define OFFRAMP_API __attribute__((visibility("default")))

typedef struct offramp_model offramp_model;

typedef enum {
    OFFRAMP_FLOAT16,
    OFFRAMP_FLOAT32,
    OFFRAMP_FLOAT64,
    OFFRAMP_INT8,
    OFFRAMP_UINT8,
    OFFRAMP_INT16,
    OFFRAMP_UINT16,
    OFFRAMP_INT32,
    OFFRAMP_UINT32,
    OFFRAMP_INT64,
    OFFRAMP_UINT64,
    OFFRAMP_BOOL
} offramp_dtype;

/* A dense, row-major tensor. Copy the model's description of an input or output, and point `data` at your buffer. */
typedef struct {
    const char *name; /* UTF-8, as in the source model */
    offramp_dtype dtype;
    int rank;
    const int64_t *shape;
    size_t bytes;
    float scale; /* real = (code - zero_point) * scale; 0 unless the tensor is quantized */
    int64_t zero_point;
    void *data; /* aligned to the size of an element */
} offramp_tensor;

/* The OFFRAMP_ABI_VERSION that the library was built with. */
OFFRAMP_API int offramp_abi_version(void);

/* Checks this CPU and the files in `folder`, maps the weights and starts `threads` - 1 threads. NULL on failure. */
OFFRAMP_API offramp_model *offramp_open(const char *folder, int threads);

/* The 32 hexadecimal digits that `offramp inspect` shows as the build. They differ whenever the bundle does. */
OFFRAMP_API const char *offramp_build_id(const offramp_model *model);

/* Descriptions in the source model's order, with null `data`, at the bundle's first shapes. NULL past the end. */
OFFRAMP_API int offramp_input_count(const offramp_model *model);
OFFRAMP_API int offramp_output_count(const offramp_model *model);
OFFRAMP_API const offramp_tensor *offramp_input(const offramp_model *model, int index);
OFFRAMP_API const offramp_tensor *offramp_output(const offramp_model *model, int index);

/* The value that an optional input has when a run leaves it out. NULL for an input that must be given. */
OFFRAMP_API const void *offramp_default(const offramp_model *model, int index);

/* The descriptions of all the outputs, each with a buffer of its own. One call of free() releases them all. */
OFFRAMP_API offramp_tensor *offramp_new_outputs(const offramp_model *model);

/* Runs directly on the caller's buffers, and returns 0 on success.
 *
 * Inputs are matched by name, in any order; an optional one may be left out, or have null `data`.
 * Outputs are in the model's order, and overlap no other buffer. One that is not wanted may have null `data`.
 * Calls on one model take turns; separate models run concurrently. A model stays usable in a forked child. */
OFFRAMP_API int offramp_run(offramp_model *model, const offramp_tensor *inputs, int input_count,
                            const offramp_tensor *outputs, int output_count);

/* Promises that the contents of these inputs' buffers, such as an encoder's keys, stay as they are until the next call
 * of this function. Runs that are given the same buffers then convert them only once, if the model has state. */
OFFRAMP_API int offramp_hold(offramp_model *model, const offramp_tensor *inputs, int input_count);

/* Returns recurrent state to its initial values. 0 on success. */
OFFRAMP_API int offramp_reset(offramp_model *model);

/* Why the calling thread's last failed call failed. */
OFFRAMP_API const char *offramp_last_error(void);

/* Stops the model's threads and frees it. NULL is allowed. */
OFFRAMP_API void offramp_close(offramp_model *model);

/* ---- Several shapes. A run picks among them by the shapes of its inputs; a decoder takes [1, n] for any n. */

OFFRAMP_API int offramp_shape_count(const offramp_model *model);

/* The descriptions of all the inputs, at one set of shapes. */
OFFRAMP_API const offramp_tensor *offramp_inputs_of_shape(const offramp_model *model, int index);

/* The descriptions of all the outputs that a run on these inputs gives. The inputs need no `data` yet. */
OFFRAMP_API const offramp_tensor *offramp_outputs_for(const offramp_model *model, const offramp_tensor *inputs,
                                                      int input_count);

/* The same with buffers, as `offramp_new_outputs` gives them. */
OFFRAMP_API offramp_tensor *offramp_new_outputs_for(const offramp_model *model, const offramp_tensor *inputs,
                                                    int input_count);

/* ---- Running in the background */

typedef struct offramp_job offramp_job;

/* Queues what `offramp_run` would do, and waits only while four jobs are pending. Nothing is copied but the
 * descriptions, so leave the buffers alone until the job is done. */
OFFRAMP_API offramp_job *offramp_submit(offramp_model *model, const offramp_tensor *inputs, int input_count,
                                        const offramp_tensor *outputs, int output_count);

/* Whether `offramp_wait` would return at once. */
OFFRAMP_API int offramp_done(const offramp_job *job);

/* Waits for a job, frees it, and returns 0 if it succeeded. Call it once for each job, from any thread. */
OFFRAMP_API int offramp_wait(offramp_job *job);

/* ---- Camera frames */

typedef enum {
    OFFRAMP_RGB,
    OFFRAMP_BGR,
    OFFRAMP_NV12,
    OFFRAMP_YUYV,
    OFFRAMP_RGBA,
    OFFRAMP_BGRA,
    OFFRAMP_GREY,
    OFFRAMP_NV21,
    OFFRAMP_I420,
    OFFRAMP_UYVY
} offramp_pixel_format;

typedef struct {
    offramp_pixel_format format;
    int width, height; /* in pixels, before any rotation */
    int stride;        /* bytes from one row to the next */
} offramp_frame_format;

/* The frames that input 0 takes, if the bundle was compiled with --frame. */
OFFRAMP_API const offramp_frame_format *offramp_frame(const offramp_model *model);

/* ---- Results. `outputs` is the array that a successful run filled. */

/* The axis on which an output's length depends on the data, and which is padded with zeros; otherwise -1. */
OFFRAMP_API int offramp_padded_axis(const offramp_model *model, int index);

/* How much of that axis is valid. For any other output, the whole of its first axis. */
OFFRAMP_API int64_t offramp_valid_length(const offramp_model *model, const offramp_tensor *outputs, int index);

/* 1 if the run found more than an output has room for, and dropped the rest; otherwise 0. */
OFFRAMP_API int offramp_bound_reached(const offramp_model *model, const offramp_tensor *outputs);

/* The names of the classes, in UTF-8. */
OFFRAMP_API int offramp_label_count(const offramp_model *model);
OFFRAMP_API const char *offramp_label(const offramp_model *model, int class_index);

/* The index of the optional input that holds a threshold of the bundle's task: "min_score" or "max_overlap". */
OFFRAMP_API int offramp_task_input(const offramp_model *model, const char *role);

/* The index of an output of the task: "boxes", "scores", "classes", "keypoints", "corners", "masks",
 * "class_map" or "embedding". */
OFFRAMP_API int offramp_task_output(const offramp_model *model, const char *role);

typedef struct {
    float x0, y0, x1, y1; /* in the picture's pixels */
    float score;
    int class_index;
    const char *label; /* NULL if the class has none; valid while the library is loaded */
} offramp_detection;

/* Fills `found` with up to `capacity` detections, best first, and returns how many. With null `found`, counts all. */
OFFRAMP_API int offramp_detections(const offramp_model *model, const offramp_tensor *outputs, offramp_detection *found,
                                   int capacity);

/* One detection's part of the output with that role: for "keypoints", the floats x, y and score of each point; for
 * "corners", x and y of all four. The output's shape says how many there are. */
OFFRAMP_API const void *offramp_detection_data(const offramp_model *model, const offramp_tensor *outputs,
                                               const char *role, int detection);

/* The size of the picture that results are in: the frame, turned upright, or else the image of input 0, in the first
 * set of shapes. */
OFFRAMP_API int offramp_picture_size(const offramp_model *model, int *width, int *height);

/* These two fill a dense image that shows the whole of that picture, at its own size or any other. 0 on success.
 * A mask is 255 on the detected object, and 0 elsewhere. A class is -1 where the model did not see the picture. */
OFFRAMP_API int offramp_mask(const offramp_model *model, const offramp_tensor *outputs, int detection, uint8_t *pixels,
                             int width, int height);
OFFRAMP_API int offramp_class_map(const offramp_model *model, const offramp_tensor *outputs, int32_t *classes,
                                  int width, int height);

/* ---- Several bundles in one program
 *
 * Compile each with a --library-name of its own, such as `faces`, and link against libfaces.so. Then:
 *
 *     OFFRAMP_DECLARE_BUNDLE(faces);
 *     offramp_model *model = offramp_open_bundle(offramp_bundle_faces(), "faces", 1);
 *
 * The functions above take the models of all the bundles. */

typedef struct offramp_bundle offramp_bundle;

#define OFFRAMP_DECLARE_BUNDLE(name) OFFRAMP_EXTERN OFFRAMP_API const offramp_bundle *offramp_bundle_##name(void)

OFFRAMP_API offramp_model *offramp_open_bundle(const offramp_bundle *bundle, const char *folder, int threads);

#ifdef __cplusplus
}
#endif

#endif
