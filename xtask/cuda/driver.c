// Stands in for the CUDA driver, for `cargo xtask bench --gpu stand-in`. Device memory is host memory.
//
// As on a card, a copy from pinned memory is only queued. It runs as late as it can, when something
// waits for it, so a slot that is filled again too early gives wrong values.
//
// STAND_IN_IDLE=1 makes all copies do nothing, to time the host's side.
// STAND_IN_MEGABYTES=N is the size of the device.

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { OK = 0, OUT_OF_MEMORY = 2, NOT_FOUND = 500, NOT_READY = 600, MOST = 1 << 16, HEADER = 4096 };

typedef struct { void *to; const void *from; size_t len; } Copy;
typedef struct { const char *start; size_t len; } Range;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Copy queue[MOST];
static size_t queued, done, allocated;
static Range pinned[MOST];
static size_t pinned_count;

static size_t device_bytes(void) {
    const char *megabytes = getenv("STAND_IN_MEGABYTES");
    return (megabytes ? atol(megabytes) : 80000) * 1000000;
}

static int is_idle(void) { return getenv("STAND_IN_IDLE") != NULL; }

static int run_until(size_t end) {
    pthread_mutex_lock(&lock);
    for (; done < end; done++) {
        Copy copy = queue[done % MOST];
        memcpy(copy.to, copy.from, copy.len);
    }
    pthread_mutex_unlock(&lock);
    return OK;
}

static int is_pinned(const char *address) {
    for (size_t i = 0; i < pinned_count; i++)
        if (address >= pinned[i].start && address < pinned[i].start + pinned[i].len) return 1;
    return 0;
}

static int copy_now(void *to, const void *from, size_t len) {
    run_until(queued);
    if (!is_idle()) memcpy(to, from, len);
    return OK;
}

static void *map(size_t len) {
    size_t *header = mmap(NULL, HEADER + len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    *header = len;
    return (char *)header + HEADER;
}

static size_t unmap(void *address) {
    size_t *header = (size_t *)((char *)address - HEADER), len = *header;
    munmap(header, HEADER + len);
    return len;
}

// Memory

int cuMemAlloc_v2(void **address, size_t len) {
    if (allocated + len > device_bytes()) return OUT_OF_MEMORY;
    __atomic_add_fetch(&allocated, len, __ATOMIC_RELAXED);
    *address = map(len);
    return OK;
}

int cuMemFree_v2(void *address) {
    run_until(queued);
    __atomic_sub_fetch(&allocated, unmap(address), __ATOMIC_RELAXED);
    return OK;
}

int cuMemHostRegister_v2(void *address, size_t len) {
    pinned[__atomic_fetch_add(&pinned_count, 1, __ATOMIC_RELAXED)] = (Range){address, len};
    return OK;
}

int cuMemHostUnregister(void *address) {
    for (size_t i = 0; i < pinned_count; i++)
        if (pinned[i].start == address) pinned[i].len = 0;
    return OK;
}

int cuMemAllocHost_v2(void **address, size_t len) {
    *address = memset(map(len), 0, len);
    return cuMemHostRegister_v2(*address, len);
}

int cuMemFreeHost(void *address) { cuMemHostUnregister(address); unmap(address); return OK; }
int cuMemHostAlloc(void **address, size_t len) { return cuMemAllocHost_v2(address, len); }
int cuMemAllocAsync(void **address, size_t len) { return cuMemAlloc_v2(address, len); }
int cuMemFreeAsync(void *address) { return cuMemFree_v2(address); }
int cuMemGetInfo_v2(size_t *left, size_t *total) { *total = device_bytes(); *left = *total - allocated; return OK; }
int cuDeviceTotalMem_v2(size_t *total) { *total = device_bytes(); return OK; }

// Copies and their order

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t len) {
    if (is_idle() || !is_pinned(from) || queued - done == MOST) return copy_now(to, from, len);
    pthread_mutex_lock(&lock);
    queue[queued++ % MOST] = (Copy){to, from, len};
    pthread_mutex_unlock(&lock);
    return OK;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t len) { return copy_now(to, from, len); }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t len) { return copy_now(to, from, len); }
int cuEventCreate(size_t **event) { *event = calloc(1, sizeof(size_t)); return OK; }
int cuEventDestroy_v2(size_t *event) { free(event); return OK; }
int cuEventRecord(size_t *event) { *event = queued; return OK; }
int cuEventQuery(size_t *event) { return done >= *event ? OK : NOT_READY; }
int cuEventSynchronize(size_t *event) { return run_until(*event); }
int cuStreamSynchronize(void) { return run_until(queued); }
int cuCtxSynchronize(void) { return run_until(queued); }

// Kernels. Candle's cast from bf16 works, its others are missing, and all further ones do nothing.

static char widen_bf16, do_nothing;

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = strcmp(name, "cast_bf16_f32") ? &do_nothing : &widen_bf16;
    return *function == &do_nothing && !strncmp(name, "cast_f16", 8) ? NOT_FOUND : OK;
}

int cuLaunchKernel(void *function, int x, int y, int z, int a, int b, int c, int shared, void *stream, void **arguments) {
    if (function != &widen_bf16 || is_idle()) return OK;
    run_until(queued);
    const uint16_t *from = *(uint16_t **)arguments[3];
    uint32_t *to = *(uint32_t **)arguments[4];
    for (size_t i = 0; i < *(size_t *)arguments[0]; i++) to[i] = (uint32_t)from[i] << 16;
    return OK;
}

// What only has to succeed

int cuDeviceGetAttribute(int *value, int attribute) {
    enum { WARP_SIZE = 10, MAJOR = 75, MINOR = 76, GRID_X = 5, GRID_Z = 7, SHARED_MEMORY = 97 };
    *value = attribute == WARP_SIZE ? 32 : attribute == MAJOR ? 8 : attribute == MINOR ? 0
           : (attribute >= GRID_X && attribute <= GRID_Z) || attribute == SHARED_MEMORY ? 65535 : 1024;
    return OK;
}

int cuGetErrorName(int error, const char **text) { *text = error == OUT_OF_MEMORY ? "out of memory" : "error"; return OK; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }
int cuDeviceGetName(char *name) { strcpy(name, "stand-in"); return OK; }

#define GIVES(function, type, value) int function(type *out) { *out = value; return OK; }
#define HANDLE(function) GIVES(function, void *, &do_nothing)
#define SUCCEEDS(function) int function(void) { return OK; }

GIVES(cuDeviceGet, int, 0) GIVES(cuDeviceGetCount, int, 1) GIVES(cuDriverGetVersion, int, 13000)
HANDLE(cuDevicePrimaryCtxRetain) HANDLE(cuCtxGetCurrent) HANDLE(cuStreamCreate) HANDLE(cuModuleLoadData)
HANDLE(cuModuleLoad) HANDLE(cublasCreate_v2) HANDLE(curandCreateGenerator)
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuCtxDestroy_v2)
SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuMemsetD8Async)
SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasDestroy_v2) SUCCEEDS(curandSetStream) SUCCEEDS(curandDestroyGenerator)
SUCCEEDS(curandSetPseudoRandomGeneratorSeed)

// What is linked, and no load calls

#define UNUSED(function) void function(void) { abort(); }

UNUSED(cuMemcpyPeerAsync) UNUSED(cuStreamIsCapturing) UNUSED(curandGenerateNormal) UNUSED(curandGenerateUniform)
UNUSED(curandGenerateNormalDouble) UNUSED(curandGenerateUniformDouble)
