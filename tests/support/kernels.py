"""Custom kernels, each in every language."""

import numpy as np

import lazyml as lm

axpy = lm.custom_kernel(
    "axpy",
    ["a", "x", "y"],
    ["result"],
    glsl="void main() { uint i = gl_GlobalInvocationID.x; result[i] = a * x[i] + y[i]; }",
    wgsl="""fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        result[id.x] = a * x[id.x] + y[id.x];
    }""",
    opencl="""kernel void axpy(float a, global const float* x, global const float* y,
                               global float* result) {
        size_t i = get_global_id(0);
        result[i] = a * x[i] + y[i];
    }""",
    numpy=lambda a, x, y: a * x + y,
    gradient=lambda inputs, outputs, gradients: (None, inputs[0] * gradients[0], gradients[0]),
)

histogram = lm.custom_kernel(
    "histogram",
    ["values"],
    ["counts", "doubled"],
    glsl="""void main() {
        uint i = gl_GlobalInvocationID.x;
        atomicAdd(counts[values[i] % BINS], 1);
        doubled[i] = 2 * values[i];
    }""",
    wgsl="""fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        atomicAdd(&counts[values[id.x] % BINS], 1);
        doubled[id.x] = 2 * values[id.x];
    }""",
    opencl="""kernel void histogram(global const int* values, global int* counts,
                                    global int* doubled) {
        int i = get_global_id(0);
        atomic_add(&counts[values[i] % BINS], 1);
        doubled[i] = 2 * values[i];
    }""",
    numpy=lambda values: (np.bincount(values % 5, minlength=5), 2 * values),
)

#: Transposes blocks of 4 by 4 through shared memory, on a grid of three dimensions.
blocks = lm.custom_kernel(
    "blocks",
    ["x"],
    ["y"],
    glsl="""shared float tile[16];
    void main() {
        uvec3 at = gl_GlobalInvocationID, own = gl_LocalInvocationID;
        uint i = (at.z * 4 + at.y) * 8 + at.x;
        tile[own.y * 4 + own.x] = x[i];
        barrier();
        y[i] = tile[own.x * 4 + own.y];
    }""",
    wgsl="""var<workgroup> tile: array<f32, 16>;
    fn main(@builtin(global_invocation_id) at: vec3<u32>,
            @builtin(local_invocation_id) own: vec3<u32>) {
        let i = (at.z * 4 + at.y) * 8 + at.x;
        tile[own.y * 4 + own.x] = x[i];
        workgroupBarrier();
        y[i] = tile[own.x * 4 + own.y];
    }""",
    opencl="""__kernel void blocks(__global const float* x, __global float* y) {
        __local float tile[16];
        int i = (get_global_id(2) * 4 + get_global_id(1)) * 8 + get_global_id(0);
        tile[get_local_id(1) * 4 + get_local_id(0)] = x[i];
        barrier(CLK_LOCAL_MEM_FENCE);
        y[i] = tile[get_local_id(0) * 4 + get_local_id(1)];
    }""",
    numpy=lambda x: x.reshape(-1, 4, 2, 4).swapaxes(1, 3).reshape(x.shape),
)

vectors = lm.custom_kernel(
    "vectors",
    ["x"],
    ["y"],
    opencl="""float4 turned(float4 v) { return (float4)(v.zw, v.xy); }
    kernel void vectors(global const float4* x, global float4* y) {
        float4 v = x[get_global_id(0)];
        y[get_global_id(0)] = fmax(turned(v), 0.0f) + dot(v, v) * (float4)(1, 0, 0, 0);
    }""",
)

abstract = lm.custom_kernel(
    "abstract",
    ["a", "b"],
    ["y"],
    opencl="""kernel void abstract(global const T* a, global const T* b, global T* y) {
        int i = get_global_id(0);
        T length = T_sqrt(T_add(T_multiply(a[i], a[i]), T_from_float(1.5f)));
        y[i] = T_less(a[i], b[i]) ? T_divide(b[i], length) : T_subtract(T_abs(b[i]), length);
    }""",
)
