/* Plain C, for a CPU that has no header of its own and perhaps no fused multiply-add. */
#define multiply_add multiply_add
INLINE f32v multiply_add(f32v a, f32v b, f32v c) { return a * b + c; }
