/* A stub of the NVIDIA functions that ONNX Runtime's CUDA provider calls to assign nodes, bind
   buffers and capture graphs. No kernel runs and no data is copied, so every logit is 0.
   As on a GPU, synchronizing the stream that is being captured fails.
   Some calls are logged to $CUDA_STUB_LOG as: GPU, thread, call, bytes, stream. */
#define _GNU_SOURCE
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEVICE_TO_HOST = 2, ERROR_STREAM_CAPTURE_UNSUPPORTED = 900, CAPABILITY_MAJOR = 75 };
static void *capturing_stream;

static int log_stream_call(const char *call, size_t bytes, void *stream) {
    FILE *log = fopen(getenv("CUDA_STUB_LOG"), "a");
    fprintf(log, "%s %d %s %zu %zu\n", getenv("CUDA_VISIBLE_DEVICES"), gettid(), call, bytes,
            (size_t)stream);
    return fclose(log);
}
static int log_call(const char *call, size_t bytes) { return log_stream_call(call, bytes, NULL); }
static int create_handle(void **handle) { *handle = malloc(1); return 0; }

int cudaGetDeviceCount(int *count) {
    const char *name = getenv("CUDA_VISIBLE_DEVICES");
    for (*count = *name != 0; *name; name++) *count += *name == ',';
    return 0;
}
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGetName(char *name) { strcpy(name, "Stub 9000"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute) {
    int capability = atoi(getenv("CUDA_STUB_CAPABILITY") ?: "90");
    *value = attribute == CAPABILITY_MAJOR ? capability / 10 : capability % 10;
    return 0;
}
int cudaGetDevice(int *device) { return *device = 0; }

struct Properties { /* the leading fields of cudaDeviceProp */
    char name[256], uuid[16], luid[8];
    unsigned mask;
    size_t memory, shared_memory;
    int registers, warp;
    size_t pitch;
    int threads, block[3], grid[3];
    size_t constant_memory;
    int major, minor;
    size_t alignments[2];
    int processors;
};
int cudaGetDeviceProperties(struct Properties *properties) {
    *properties = (struct Properties){
        .name = "stub", .memory = 1L << 33, .shared_memory = 49152, .warp = 32, .threads = 1024,
        .block = {1024, 1024, 64}, .grid = {2147483647, 65535, 65535}, .major = 9, .processors = 100};
    return 0;
}

int cudaMallocHost(void **memory, size_t bytes) { return posix_memalign(memory, 256, bytes); }
int cudaMalloc(void **memory, size_t bytes) {
    return cudaMallocHost(memory, bytes) || log_call("allocate", malloc_usable_size(*memory));
}
int cudaFree(void *memory) { log_call("free", malloc_usable_size(memory)); free(memory); return 0; }
int cudaMemcpyAsync(void *destination, void *source, size_t bytes, int kind, void *stream) {
    const char *names[] = {"copy_on_host", "copy_to_device", "copy_to_host", "copy_on_device"};
    if (kind == DEVICE_TO_HOST) memset(destination, 0, bytes);
    return log_stream_call(names[kind & 3], bytes, stream);
}
int cudaMemcpy(void *destination, void *source, size_t bytes, int kind) {
    return cudaMemcpyAsync(destination, source, bytes, kind, NULL);
}
int cudaMemsetAsync(void *memory, int value, size_t bytes, void *stream) {
    return log_stream_call("kernel", 0, stream);
}
struct Dimensions { unsigned x, y, z; };
int __cudaPushCallConfiguration(struct Dimensions grid, struct Dimensions block, size_t bytes,
                                void *stream) {
    return log_stream_call("kernel", 0, stream);
}
int cudaDeviceSynchronize() { return log_call("synchronize", 0); }
int cudaEventSynchronize() { return log_call("synchronize", 0); }
int cudaLaunchHostFunc() { return log_call("host_function", 0); }

int cudaStreamCreateWithFlags(void **stream, unsigned flags) {
    return create_handle(stream) || log_stream_call(flags ? "stream" : "blocking_stream", 0, *stream);
}
int cudaStreamBeginCapture(void *stream, int mode) {
    capturing_stream = stream;
    return log_stream_call(mode ? "capture" : "global_capture", 0, stream);
}
int cudaStreamEndCapture(void *stream, void **graph) {
    capturing_stream = NULL;
    if (getenv("CUDA_STUB_FAIL_CAPTURE")) return ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return create_handle(graph) || log_stream_call("end_capture", 0, stream);
}
int cudaStreamIsCapturing(void *stream, int *status) {
    *status = stream && stream == capturing_stream;
    return 0;
}
int cudaStreamSynchronize(void *stream) {
    if (stream && stream == capturing_stream) return ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return log_stream_call("synchronize", 0, stream);
}
int cudaGraphInstantiate(void **executable) { return create_handle(executable); }
int cudaGraphLaunch(void *executable, void *stream) { return log_stream_call("replay", 0, stream); }

/* A cuBLAS handle holds its stream. */
int cublasCreate_v2(void **handle) { *handle = calloc(1, sizeof(void *)); return 0; }
int cublasSetStream_v2(void **handle, void *stream) { *handle = stream; return 0; }
int cublasLtCreate(void **handle) { return create_handle(handle); }
int cublasSgemm_v2(void **handle) { return log_stream_call("kernel", 0, *handle); }
int cublasGemmEx(void **handle) { return cublasSgemm_v2(handle); }
int cublasScopy_v2(void **handle) { return cublasSgemm_v2(handle); }

int cudnnCreate(void **handle) { return create_handle(handle); }
long cudnnGetVersion() { return 92900; }
int cudnnGetReductionIndicesSize(long a, long b, long c, long d, size_t *bytes) { return *bytes = 0; }
int cudnnGetReductionWorkspaceSize(long a, long b, long c, long d, size_t *bytes) { return *bytes = 0; }
