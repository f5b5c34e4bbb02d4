// What every OpenCL kernel starts with, in OpenCL C 1.2. Constants: ITEMS, the size of a work-group and a power of
// two; STORED, the type of the values; FLOAT_BITS, their width, or 0 for integers.
#define KERNEL __kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void

// A pyopencl array is a buffer and an offset in bytes. One that is absent is a null buffer.
#define ARRAY(name) __global char *name##_buffer, long name##_offset
#define PRESENT(name) (name##_buffer != 0)
#define AS(type, name) ((__global type*)(name##_buffer + name##_offset))

#if FLOAT_BITS == 64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double Real;
#else
typedef float Real;
#endif

// Few devices compute in float16, but all can convert it as they load and store.
#if FLOAT_BITS == 16
#define READ(values, index) vload_half(index, values)
#define WRITE(values, index, value) vstore_half((float)(value), index, values)
#else
#define READ(values, index) (values)[index]
#define WRITE(values, index, value) (values)[index] = (value)
#endif

