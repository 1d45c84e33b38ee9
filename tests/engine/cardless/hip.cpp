// A stand-in for AMD's HIP runtime, on top of the stand-in driver, whose error numbers it shares.
//
// A thread is always on some card, the first unless it chooses another. A failure is kept until it is asked for.
#include <cstddef>

extern "C" {

int cuInit(unsigned);
int cuDeviceGet(int *, int);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxPushCurrent_v2(void *);
int cuCtxPopCurrent_v2(void **);
int cuCtxSynchronize();
int cuMemHostAlloc(void **, size_t, unsigned);
int cuMemFreeHost(void *);
int cuModuleLoadData(void **, const void *);
int cuModuleGetFunction(void **, void *, const char *);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   void *, void **, void **);

static thread_local int card, last_error;

int hipCtxGetCurrent(void **context) {
    int device;
    return cuDeviceGet(&device, card) ?: cuDevicePrimaryCtxRetain(context, device);
}

static int noted(int result) { return result ? last_error = result : 0; }

static void enter() {
    void *context = nullptr;
    hipCtxGetCurrent(&context);
    cuCtxPushCurrent_v2(context);
}

static int leave(int result) {
    cuCtxPopCurrent_v2(nullptr);
    return noted(result);
}

#define ON_THE_CARD(call) { enter(); return leave(call); }

int hipInit(unsigned flags) { return noted(cuInit(flags)); }
int hipDeviceGet(int *device, int ordinal) { return noted(cuDeviceGet(device, ordinal)); }
int hipDevicePrimaryCtxRetain(void **context, int device) { return noted(cuDevicePrimaryCtxRetain(context, device)); }
int hipGetDevice(int *ordinal) { return *ordinal = card, 0; }
int hipSetDevice(int ordinal) { return card = ordinal, 0; }
int hipDeviceSynchronize() ON_THE_CARD(cuCtxSynchronize())
int hipHostMalloc(void **memory, size_t size, unsigned flags) ON_THE_CARD(cuMemHostAlloc(memory, size, flags))
int hipHostFree(void *memory) ON_THE_CARD(cuMemFreeHost(memory))
int hipModuleLoadData(void **module, const void *image) ON_THE_CARD(cuModuleLoadData(module, image))
int hipModuleGetFunction(void **function, void *module, const char *name)
    ON_THE_CARD(cuModuleGetFunction(function, module, name))
int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **given, void **extra)
    ON_THE_CARD(cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                               shared, stream, given, extra))

const char *hipGetErrorName(int error) { return error == 2 ? "hipErrorOutOfMemory" : "hipErrorUnknown"; }

int hipGetLastError() {
    const int error = last_error;
    last_error = 0;
    return error;
}
}
