// A fake libcuda for a machine without a GPU. It runs nothing, and reports each launch.
#include <stdint.h>
#include <stdlib.h>

#include "cuda.h"

typedef struct {
  uint64_t grid[3], block[3], shared_bytes, stream, function, uses_pdl;
  void **parameters;
} LaunchRecord;

void (*on_launch)(const LaunchRecord *);
int num_sms, max_shared_memory;
CUresult load_status;  // what cuModuleLoadData returns

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  LaunchRecord record = {
      .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
      .block = {config->blockDimX, config->blockDimY, config->blockDimZ},
      .shared_bytes = config->sharedMemBytes,
      .stream = (uintptr_t)config->hStream,
      .function = (uintptr_t)function,
      .parameters = parameters,
  };
  for (const CUlaunchAttribute *a = config->attrs; a < config->attrs + config->numAttrs; a++)
    if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      record.uses_pdl = a->value.programmaticStreamSerializationAllowed;
  on_launch(&record);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? num_sms : max_shared_memory;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = calloc(1, sizeof(int));  // a unique handle, which points to the kernel's carve-out
  return load_status;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) *(int *)function = value;
  return CUDA_SUCCESS;
}

#define STUB_OUTPUT(call, value) \
  CUresult call {                \
    *out = value;                \
    return CUDA_SUCCESS;         \
  }
STUB_OUTPUT(cuCtxGetCurrent(CUcontext *out), (CUcontext)1)
STUB_OUTPUT(cuCtxGetDevice(CUdevice *out), 0)
STUB_OUTPUT(cuDeviceGet(CUdevice *out, int ordinal), 0)
STUB_OUTPUT(cuDeviceGetCount(int *out), 1)
STUB_OUTPUT(cuDriverGetVersion(int *out), CUDA_VERSION)
STUB_OUTPUT(cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name),
            (CUfunction)module)

// Triton's launcher links against these too. Those that it must not call return an error.
#define STUB_STATUS(name, status)            \
  CUresult name##_stub(void) __asm__(#name); \
  CUresult name##_stub(void) { return status; }
STUB_STATUS(cuInit, CUDA_SUCCESS)
STUB_STATUS(cuFuncSetCacheConfig, CUDA_SUCCESS)
STUB_STATUS(cuModuleUnload, CUDA_SUCCESS)
STUB_STATUS(cuCtxGetLimit, CUDA_ERROR_NOT_SUPPORTED)
STUB_STATUS(cuCtxSetLimit, CUDA_ERROR_NOT_SUPPORTED)
STUB_STATUS(cuCtxSetCurrent, CUDA_ERROR_NOT_SUPPORTED)
STUB_STATUS(cuDevicePrimaryCtxRetain, CUDA_ERROR_NOT_SUPPORTED)
STUB_STATUS(cuPointerGetAttribute, CUDA_ERROR_NOT_SUPPORTED)
STUB_STATUS(cuPointerGetAttributes, CUDA_ERROR_NOT_SUPPORTED)
STUB_STATUS(cuStreamIsCapturing, CUDA_ERROR_NOT_SUPPORTED)

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "the recording driver does not support this call";
  return CUDA_SUCCESS;
}
