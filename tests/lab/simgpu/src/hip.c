/* HIP, hipBLAS and rocBLAS, as far as ggml calls them. HIP copies CUDA's interface and its error
 * numbers, so nearly every function is its twin in cuda.c under another name. */
#include "simgpu.h"

#include <stdio.h>

/* No twin reads more than seven arguments, and each is an integer or a pointer. */
typedef uintptr_t word;
#define TWIN(hip, cuda)                                          \
    word cuda(word, word, word, word, word, word, word);         \
    API word hip(word a, word b, word c, word d, word e, word f, word g) { return cuda(a, b, c, d, e, f, g); }
#define RUNTIME(name) TWIN(hip##name, cuda##name)
#define HIDDEN(name)  TWIN(__hip##name, __cuda##name)
#define BLAS(name)    TWIN(hipblas##name, cublas##name)

HIDDEN(PopCallConfiguration) HIDDEN(PushCallConfiguration)
HIDDEN(RegisterFatBinary) HIDDEN(RegisterFunction) HIDDEN(UnregisterFatBinary)

RUNTIME(DeviceCanAccessPeer) RUNTIME(DeviceEnablePeerAccess) RUNTIME(DeviceGetPCIBusId)
RUNTIME(DeviceSynchronize) RUNTIME(GetDevice) RUNTIME(GetDeviceCount) RUNTIME(SetDevice)
RUNTIME(GetErrorString) RUNTIME(GetLastError)
TWIN(hipGetDevicePropertiesR0600, cudaGetDeviceProperties_v2)

RUNTIME(Malloc) RUNTIME(MallocManaged) RUNTIME(Free) RUNTIME(MemAdvise) RUNTIME(MemGetInfo)
RUNTIME(HostGetDevicePointer) RUNTIME(HostRegister) RUNTIME(HostUnregister)
TWIN(hipHostMalloc, cudaMallocHost) TWIN(hipHostFree, cudaFreeHost)
RUNTIME(Memcpy2DAsync) RUNTIME(MemcpyAsync) RUNTIME(MemcpyPeerAsync) RUNTIME(Memset) RUNTIME(MemsetAsync)

RUNTIME(LaunchKernel) RUNTIME(LaunchCooperativeKernel) RUNTIME(FuncSetAttribute)
TWIN(hipOccupancyMaxActiveBlocksPerMultiprocessor, cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
RUNTIME(StreamCreateWithFlags) RUNTIME(StreamDestroy) RUNTIME(StreamSynchronize) RUNTIME(StreamWaitEvent)
RUNTIME(StreamBeginCapture) RUNTIME(StreamEndCapture)
RUNTIME(EventCreateWithFlags) RUNTIME(EventDestroy) RUNTIME(EventRecord) RUNTIME(EventSynchronize)
RUNTIME(GraphInstantiate) RUNTIME(GraphLaunch) RUNTIME(GraphDestroy)
RUNTIME(GraphExecDestroy) RUNTIME(GraphExecUpdate)

TWIN(hipblasCreate, cublasCreate_v2) TWIN(hipblasDestroy, cublasDestroy_v2)
TWIN(hipblasSetStream, cublasSetStream_v2) TWIN(hipblasSgemm, cublasSgemm_v2)
BLAS(GemmEx) BLAS(GemmBatchedEx) BLAS(GemmStridedBatchedEx)
BLAS(SgemmBatched) BLAS(SgemmStridedBatched) BLAS(StrsmBatched)

/* HIP numbers its attributes differently, and ggml asks for only this one. */
API int hipDeviceGetAttribute(int *value, int which)
{
    enum { COOPERATIVE_LAUNCH = 10 };
    if (which != COOPERATIVE_LAUNCH)
        die("hipDeviceGetAttribute does not know attribute %d", which);
    *value = 1;
    return 0;
}

#define ROCBLAS_VERSION "4.4.0"

API void rocblas_initialize(void) {}
API int rocblas_get_version_string_size(size_t *size) { *size = sizeof ROCBLAS_VERSION; return 0; }
API int rocblas_get_version_string(char *out, size_t size) { snprintf(out, size, ROCBLAS_VERSION); return 0; }
