// CUDA's runtime, driver and cuBLAS for a GB10 that holds no data and runs no kernel. Load it with LD_PRELOAD.
//
// Device memory is address space only: a write is dropped and a read gives zeros. A launch is checked against the
// device's limits and counted. A call that is missing here fails, as it does on any machine without a GPU.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

constexpr size_t kTotalBytes = size_t{127600524} << 10;  // a Spark's MemTotal
constexpr size_t kAddressSpace = size_t{16} << 40, kPage = 2 << 20, kLargeCopy = 32 << 20;
constexpr int kVersion = 13020, kSms = 48, kThreadsPerBlock = 1024, kThreadsPerSm = 1536;
constexpr int kSharedDefault = 49152, kSharedOptIn = 101376, kSharedPerSm = 102400;

struct Kernel {
  std::string name;
  int shared_limit = kSharedDefault;
};
struct Count {
  long launched = 0, captured = 0;
};
struct Configuration {
  dim3 grid, block;
  size_t shared;
  void* stream;
};
struct Device {
  std::recursive_mutex mutex;
  char* base = (char*)mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  size_t next = 0, used = 0;
  std::map<size_t, size_t> allocations, pinned;
  std::unordered_map<const void*, Kernel> kernels;
  std::map<std::pair<const void*, const void*>, Count> launches;  // by call site and kernel
  std::atomic<size_t> handles{0x1000};
  size_t capture = 0;
};

Device& gpu() {
  static auto* device = new Device;  // Libraries call in before main and after it.
  return *device;
}
#define LOCKED std::lock_guard<std::recursive_mutex> lock(gpu().mutex)

thread_local int last_error;
thread_local char reason[1024] = "no error";
thread_local std::vector<Configuration> configurations;

template <typename... Values>
int fail(int code, const char* format, Values... values) {
  snprintf(reason, sizeof reason, format, values...);
  fprintf(stderr, "hollow GB10: %s\n", reason);
  return last_error = code;
}

template <typename T, typename V>
int give(T* place, V value) {
  if (place) *place = (T)value;
  return 0;
}

size_t handle() { return gpu().handles += 16; }
bool on_device(const void* address) { return size_t((char*)address - gpu().base) < kAddressSpace; }

bool is_pinned(const void* address) {
  LOCKED;
  auto after = gpu().pinned.upper_bound((size_t)address);
  return after != gpu().pinned.begin() && (--after, (size_t)address < after->first + after->second);
}

size_t reserve(size_t size) {
  LOCKED;
  size_t start = ((size_t)gpu().base + gpu().next + kPage - 1) / kPage * kPage;
  gpu().next = start + size + 1 - (size_t)gpu().base;
  return start;
}

int take(size_t key, size_t size) {
  LOCKED;
  if (size > kTotalBytes - gpu().used) return fail(2, "out of memory: %zu more bytes were asked for", size);
  gpu().used += gpu().allocations[key] = size;
  return 0;
}

int release(size_t key) {
  LOCKED;
  if (auto entry = gpu().allocations.extract(key)) gpu().used -= entry.mapped();
  return 0;
}

bool in_a_shard(const void* address) {
  std::ifstream maps("/proc/self/maps");
  size_t start, end;
  for (std::string line; getline(maps, line);)
    if (sscanf(line.c_str(), "%zx-%zx", &start, &end) == 2 && start <= (size_t)address && (size_t)address < end)
      return line.ends_with(".safetensors");
  return false;
}

int copy(void* to, const void* from, size_t size) {
  if (!on_device(to)) on_device(from) ? memset(to, 0, size) : memmove(to, from, size);
  else if (size > kLargeCopy && !on_device(from) && in_a_shard(from))
    return fail(1, "a GB10 must not be made to read %zu bytes of a mapped file", size);
  return 0;
}

int wait() { return gpu().capture ? fail(900, "%s", "the device was awaited during a graph's capture") : 0; }

int launch(const void* site, const void* function, dim3 grid, dim3 block, size_t shared) {
  LOCKED;
  const Kernel& kernel = gpu().kernels[function];
  size_t threads = size_t{block.x} * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y >> 16 || grid.z >> 16)
    return fail(1, "a grid of %u x %u x %u for %s", grid.x, grid.y, grid.z, kernel.name.c_str());
  if (!threads || threads > kThreadsPerBlock)
    return fail(1, "a block of %zu threads for %s", threads, kernel.name.c_str());
  if (shared > size_t(kernel.shared_limit))
    return fail(1, "%zu bytes of shared memory, of %d, for %s", shared, kernel.shared_limit, kernel.name.c_str());
  Count& count = gpu().launches[{site, function}];
  count.launched++;
  count.captured += gpu().capture != 0;
  return 0;
}
#define LAUNCH(...) launch(__builtin_return_address(0), __VA_ARGS__)

int set_attribute(const void* function, int attribute, int value) {
  LOCKED;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return 0;
  Kernel& kernel = gpu().kernels[function];
  if (value > kSharedOptIn)
    return fail(1, "%d bytes of shared memory, of %d, for %s", value, kSharedOptIn, kernel.name.c_str());
  return give(&kernel.shared_limit, value);
}

size_t new_kernel(const char* name) {
  LOCKED;
  size_t function = handle();
  gpu().kernels[(void*)function].name = name;
  return function;
}

// Registers are not known, so this is an upper bound.
int resident_blocks(int threads, size_t shared) {
  return std::min<size_t>({24, size_t(kThreadsPerSm / threads), kSharedPerSm / (shared + 1024)});
}

int device_attribute(int* value, int attribute) {
#define IS(name) CU_DEVICE_ATTRIBUTE_##name
  static const std::map<int, int> known = {
      {IS(COMPUTE_CAPABILITY_MAJOR), 12}, {IS(COMPUTE_CAPABILITY_MINOR), 1}, {IS(MULTIPROCESSOR_COUNT), kSms},
      {IS(MAX_THREADS_PER_BLOCK), kThreadsPerBlock}, {IS(MAX_THREADS_PER_MULTIPROCESSOR), kThreadsPerSm},
      {IS(MAX_SHARED_MEMORY_PER_BLOCK), kSharedDefault}, {IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN), kSharedOptIn},
      {IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR), kSharedPerSm}, {IS(RESERVED_SHARED_MEMORY_PER_BLOCK), 1024},
      {IS(MAX_BLOCK_DIM_X), 1024}, {IS(MAX_BLOCK_DIM_Y), 1024}, {IS(MAX_BLOCK_DIM_Z), 64},
      {IS(MAX_GRID_DIM_X), INT32_MAX}, {IS(MAX_GRID_DIM_Y), 65535}, {IS(MAX_GRID_DIM_Z), 65535},
      {IS(MAX_REGISTERS_PER_BLOCK), 65536}, {IS(MAX_REGISTERS_PER_MULTIPROCESSOR), 65536},
      {IS(MAX_BLOCKS_PER_MULTIPROCESSOR), 24}, {IS(WARP_SIZE), 32}, {IS(L2_CACHE_SIZE), 24 << 20},
      {IS(INTEGRATED), 1}, {IS(UNIFIED_ADDRESSING), 1}, {IS(CAN_MAP_HOST_MEMORY), 1}, {IS(COOPERATIVE_LAUNCH), 1},
      {IS(CLUSTER_LAUNCH), 1}, {IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED), 1}, {IS(GLOBAL_MEMORY_BUS_WIDTH), 256},
      {IS(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED), 1}, {IS(HANDLE_TYPE_FABRIC_SUPPORTED), 0},
      {IS(GPU_DIRECT_RDMA_SUPPORTED), 0}, {IS(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED), 0},
      // Only estimates of speed read the clocks, and nothing is timed here.
      {IS(CLOCK_RATE), 1000000}, {IS(MEMORY_CLOCK_RATE), 1000000},
  };
  auto found = known.find(attribute);
  return found == known.end() ? fail(1, "device attribute %d is not simulated", attribute) : give(value, found->second);
}

int entry_point(const char* name, void** function, int* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  return give(status, *function == nullptr);
}

}  // namespace

// The symbol is given apart from the C++ name, which lets a function leave out the arguments that it ignores.
#define CALL(name, ...)                                  \
  int hollow_##name(__VA_ARGS__) __asm__(#name);         \
  int hollow_##name(__VA_ARGS__)
#define SUCCEEDS(name) CALL(name) { return 0; }
#define CREATES(name) CALL(name, size_t* created) { return give(created, handle()); }
#define ANSWERS(name, value) CALL(name, int* answer) { return give(answer, value); }
#define WAITS(name) CALL(name) { return wait(); }
#define TEXT(name)                           \
  const char* hollow_##name() __asm__(#name); \
  const char* hollow_##name()

// One line for each call site and kernel: the calling library, the kernel, launches, and those of them captured.
TEXT(hollowLaunches) {
  LOCKED;
  static std::string lines;
  lines.clear();
  for (auto& [key, count] : gpu().launches) {
    Dl_info caller;
    lines += std::string(dladdr(key.first, &caller) ? caller.dli_fname : "generated code") + "\t" +
             gpu().kernels[key.second].name + "\t" + std::to_string(count.launched) + "\t" +
             std::to_string(count.captured) + "\n";
  }
  return lines.c_str();
}

// Errors
TEXT(cudaGetErrorString) { return reason; }
TEXT(cudaGetErrorName) { return reason; }
CALL(cuGetErrorString, int, const char** text) { return give(text, reason); }
CALL(cuGetErrorName, int, const char** text) { return give(text, reason); }
CALL(cudaPeekAtLastError) { return last_error; }
CALL(cudaGetLastError) {
  int error = last_error;
  last_error = 0;
  return error;
}

// The device
CALL(cuGetProcAddress_v2, const char* name, void** function, int, uint64_t, int* status) {
  return entry_point(name, function, status);
}
CALL(cudaGetDriverEntryPointByVersion, const char* name, void** function, int, uint64_t, int* status) {
  return entry_point(name, function, status);
}
SUCCEEDS(cuLogsRegisterCallback) SUCCEEDS(cuLogsUnregisterCallback) SUCCEEDS(cuCtxPushCurrent_v2)
CALL(cuCtxPopCurrent_v2, size_t* context) { return give(context, 1); }
SUCCEEDS(cuInit) SUCCEEDS(cudaSetDevice) SUCCEEDS(cuCtxSetCurrent)
ANSWERS(cudaDriverGetVersion, kVersion) ANSWERS(cuDriverGetVersion, kVersion) ANSWERS(cudaRuntimeGetVersion, 13000)
ANSWERS(cudaGetDeviceCount, 1) ANSWERS(cuDeviceGetCount, 1)
ANSWERS(cudaGetDevice, 0) ANSWERS(cuDeviceGet, 0) ANSWERS(cuCtxGetDevice, 0) ANSWERS(cuCtxGetDevice_v2, 0)
CALL(cuGetExportTable) { return CUDA_ERROR_NOT_SUPPORTED; }  // NVRTC asks, and does without.
CALL(cuCtxGetCurrent, size_t* context) { return give(context, 1); }
CALL(cuDevicePrimaryCtxRetain, size_t* context) { return give(context, 1); }
CALL(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* active) { return give(flags, 0) | give(active, 1); }
CALL(cuDeviceGetName, char* name, int size) { return snprintf(name, size, "NVIDIA GB10") < 0; }
CALL(cudaDeviceGetAttribute, int* value, int attribute) { return device_attribute(value, attribute); }
CALL(cuDeviceGetAttribute, int* value, int attribute) { return device_attribute(value, attribute); }
CALL(cudaGetDeviceProperties, cudaDeviceProp* properties) {
  memset(properties, 0, sizeof *properties);
  hollow_cuDeviceGetName(properties->name, sizeof properties->name);
  properties->totalGlobalMem = kTotalBytes;
  int value;
#define FILL(field, name) device_attribute(&value, IS(name)), properties->field = value
  FILL(major, COMPUTE_CAPABILITY_MAJOR), FILL(minor, COMPUTE_CAPABILITY_MINOR);
  FILL(multiProcessorCount, MULTIPROCESSOR_COUNT), FILL(warpSize, WARP_SIZE), FILL(l2CacheSize, L2_CACHE_SIZE);
  FILL(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK), FILL(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR);
  FILL(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK), FILL(sharedMemPerBlockOptin, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  FILL(sharedMemPerMultiprocessor, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  FILL(reservedSharedMemPerBlock, RESERVED_SHARED_MEMORY_PER_BLOCK);
  FILL(maxThreadsDim[0], MAX_BLOCK_DIM_X), FILL(maxThreadsDim[1], MAX_BLOCK_DIM_Y), FILL(maxThreadsDim[2], MAX_BLOCK_DIM_Z);
  FILL(maxGridSize[0], MAX_GRID_DIM_X), FILL(maxGridSize[1], MAX_GRID_DIM_Y), FILL(maxGridSize[2], MAX_GRID_DIM_Z);
  FILL(regsPerBlock, MAX_REGISTERS_PER_BLOCK), FILL(regsPerMultiprocessor, MAX_REGISTERS_PER_MULTIPROCESSOR);
  FILL(maxBlocksPerMultiProcessor, MAX_BLOCKS_PER_MULTIPROCESSOR), FILL(memoryBusWidth, GLOBAL_MEMORY_BUS_WIDTH);
  FILL(integrated, INTEGRATED), FILL(unifiedAddressing, UNIFIED_ADDRESSING), FILL(canMapHostMemory, CAN_MAP_HOST_MEMORY);
  FILL(cooperativeLaunch, COOPERATIVE_LAUNCH), FILL(clusterLaunch, CLUSTER_LAUNCH);
  return 0;
}

// Memory
CALL(cudaMemGetInfo, size_t* free, size_t* total) { return give(free, kTotalBytes - gpu().used) | give(total, kTotalBytes); }
CALL(cudaMalloc, size_t* address, size_t size) { return take(*address = reserve(size), size); }
CALL(cudaFree, size_t address) { return release(address); }
CALL(cuMemAddressReserve, size_t* address, size_t size) { return give(address, reserve(size)); }
CALL(cuMemCreate, size_t* created, size_t size) { return take(*created = handle(), size); }
CALL(cuMemRelease, size_t created) { return release(created); }
CALL(cuMemGetAllocationGranularity, size_t* size) { return give(size, kPage); }
SUCCEEDS(cuMemAddressFree) SUCCEEDS(cuMemMap) SUCCEEDS(cuMemUnmap) SUCCEEDS(cuMemSetAccess)
CALL(cudaHostRegister, size_t address, size_t size) {
  LOCKED;
  return give(&gpu().pinned[address], size);
}
CALL(cudaHostUnregister, size_t address) {
  LOCKED;
  return gpu().pinned.erase(address) ? 0 : fail(713, "%zx is not pinned", address);
}
CALL(cudaHostAlloc, void** address, size_t size) {
  *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return fail(2, "cannot pin %zu bytes", size);
  return hollow_cudaHostRegister((size_t)*address, size + 1);
}
CALL(cudaFreeHost, void* address) {
  LOCKED;
  if (auto entry = gpu().pinned.extract((size_t)address)) munmap(address, entry.mapped());
  return 0;
}
CALL(cudaHostGetDevicePointer, void** mapped, void* address) {
  return is_pinned(address) ? give(mapped, address) : fail(1, "%p is not pinned", address);
}
CALL(cudaPointerGetAttributes, cudaPointerAttributes* attributes, void* address) {
  bool device = on_device(address), pinned = is_pinned(address);
  attributes->type = device ? cudaMemoryTypeDevice : pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  attributes->device = 0;
  attributes->devicePointer = device || pinned ? address : nullptr;
  attributes->hostPointer = device ? nullptr : address;
  return 0;
}
CALL(cuPointerGetAttribute, void* value, int attribute, void* address) {
  if (!on_device(address) && !is_pinned(address)) return fail(1, "the device cannot reach %p", address);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return give((void**)value, address);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return give((int*)value, 0);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return give((int*)value, on_device(address) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
    default: return fail(1, "pointer attribute %d is not simulated", attribute);
  }
}
CALL(cuPointerGetAttributes, unsigned count, int* attributes, void** values, void* address) {
  for (unsigned index = 0; index < count; index++)
    if (int error = hollow_cuPointerGetAttribute(values[index], attributes[index], address)) return error;
  return 0;
}
CALL(cudaMemcpyAsync, void* to, const void* from, size_t size) { return copy(to, from, size); }
CALL(cudaMemcpy, void* to, const void* from, size_t size) { return wait() ?: copy(to, from, size); }
CALL(cudaMemcpy2DAsync, char* to, size_t to_pitch, char* from, size_t from_pitch, size_t width, size_t rows) {
  for (size_t row = 0; row < rows && !on_device(to); row++) copy(to + row * to_pitch, from + row * from_pitch, width);
  return 0;
}
SUCCEEDS(cuMemsetD32_v2) SUCCEEDS(cuMemsetD32Async)
SUCCEEDS(cudaMemset) SUCCEEDS(cudaMemsetAsync) SUCCEEDS(cuMemsetD8_v2) SUCCEEDS(cuMemsetD8Async) SUCCEEDS(cudaMemcpyToSymbol)

// Streams, events and graphs. While one stream is being captured, all are.
CREATES(cudaStreamCreateWithPriority) CREATES(cudaStreamCreateWithFlags) CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags) CREATES(cudaGraphInstantiateWithFlags) CREATES(cudaUserObjectCreate)
SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaGraphLaunch) SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cudaUserObjectRelease) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
WAITS(cudaDeviceSynchronize) WAITS(cudaStreamSynchronize) WAITS(cudaEventSynchronize)
WAITS(cuCtxSynchronize) WAITS(cuStreamSynchronize)
CALL(cudaDeviceGetStreamPriorityRange, int* least, int* greatest) { return give(least, 0) | give(greatest, -5); }
CALL(cudaEventElapsedTime, float* milliseconds) { return give(milliseconds, 10); }  // so autotuners see a tie
CALL(cudaStreamBeginCapture) { return give(&gpu().capture, handle()); }
CALL(cudaStreamEndCapture, void*, size_t* graph) { return give(graph, gpu().capture) | give(&gpu().capture, 0); }
CALL(cudaStreamIsCapturing, void*, int* status) { return give(status, gpu().capture != 0); }
CALL(cuStreamIsCapturing, void*, int* status) { return give(status, gpu().capture != 0); }
CALL(cudaStreamGetCaptureInfo, void*, int* status, size_t* id, size_t* graph, void** nodes, void** edges, size_t* count) {
  return give(status, gpu().capture != 0) | give(id, gpu().capture) | give(graph, gpu().capture) |
         give(nodes, nullptr) | give(edges, nullptr) | give(count, 0);
}
CALL(cudaGraphGetNodes, void*, void*, size_t* count) { return give(count, 1); }

// Kernels that were compiled into a library
void* hollow_register(void* binary) __asm__("__cudaRegisterFatBinary");
void* hollow_register(void* binary) { return binary; }
SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaRegisterVar)
CALL(__cudaRegisterFunction, void*, const void* function, const char* name) {
  LOCKED;
  gpu().kernels[function].name = name;
  return 0;
}
CALL(__cudaGetKernel, const void** kernel, const void* function) { return give(kernel, function); }
CALL(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, void* stream) {
  configurations.push_back({grid, block, shared, stream});
  return 0;
}
CALL(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, void** stream) {
  Configuration last = configurations.back();
  configurations.pop_back();
  return give(grid, last.grid) | give(block, last.block) | give(shared, last.shared) | give(stream, last.stream);
}
CALL(__cudaLaunchKernel, void* function, dim3 grid, dim3 block, void**, size_t shared) { return LAUNCH(function, grid, block, shared); }
CALL(cudaLaunchKernel, void* function, dim3 grid, dim3 block, void**, size_t shared) { return LAUNCH(function, grid, block, shared); }
CALL(cudaLaunchKernelExC, cudaLaunchConfig_t* how, void* function) {
  return LAUNCH(function, how->gridDim, how->blockDim, how->dynamicSmemBytes);
}
CALL(cudaFuncSetAttribute, void* function, int attribute, int value) { return set_attribute(function, attribute, value); }
CALL(cudaFuncGetAttributes, cudaFuncAttributes* attributes, void* function) {
  LOCKED;
  memset(attributes, 0, offsetof(cudaFuncAttributes, reserved));
  attributes->maxThreadsPerBlock = kThreadsPerBlock;
  attributes->ptxVersion = attributes->binaryVersion = 120;
  return give(&attributes->maxDynamicSharedSizeBytes, gpu().kernels[function].shared_limit);
}
#define OCCUPANCY(name) \
  CALL(name, int* blocks, void*, int threads, size_t shared) { return give(blocks, resident_blocks(threads, shared)); }
OCCUPANCY(cudaOccupancyMaxActiveBlocksPerMultiprocessor) OCCUPANCY(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
OCCUPANCY(cuOccupancyMaxActiveBlocksPerMultiprocessor)

// Kernels that were compiled at run time
CREATES(cuModuleLoadData) CREATES(cuModuleLoadDataEx) CREATES(cuModuleLoad) CREATES(cuLibraryLoadData)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuLibraryUnload)
ANSWERS(cuLibraryGetKernelCount, 1) SUCCEEDS(cuFuncSetCacheConfig)
CALL(cuModuleGetFunction, size_t* function, void*, const char* name) { return give(function, new_kernel(name)); }
CALL(cuLibraryEnumerateKernels, size_t* kernel) { return give(kernel, new_kernel("kernel")); }
CALL(cuKernelGetFunction, void** function, void* kernel) { return give(function, kernel); }
CALL(cuFuncSetAttribute, void* function, int attribute, int value) { return set_attribute(function, attribute, value); }
CALL(cuFuncGetAttribute, int* value, int attribute) {
  return give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kThreadsPerBlock : 0);
}
CALL(cuLaunchKernel, void* function, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j, unsigned k, unsigned shared) {
  return LAUNCH(function, {x, y, z}, {i, j, k}, shared);
}
CALL(cuLaunchKernelEx, CUlaunchConfig* how, void* function) {
  return LAUNCH(function, {how->gridDimX, how->gridDimY, how->gridDimZ}, {how->blockDimX, how->blockDimY, how->blockDimZ},
                how->sharedMemBytes);
}
// CuTe DSL has its own copy of the runtime, behind these names.
CREATES(_cudaLibraryLoadData) SUCCEEDS(_cudaLibraryUnload) SUCCEEDS(_cudaSetDevice)
ANSWERS(_cudaGetDevice, 0) ANSWERS(_cuDeviceGet, 0) ANSWERS(_cudaGetDeviceCount, 1) ANSWERS(_cuKernelGetAttribute, 0)
CALL(_cudaDeviceGetAttribute, int* value, int attribute) { return device_attribute(value, attribute); }
CALL(_cudaLibraryGetKernel, size_t* kernel, void*, const char* name) { return give(kernel, new_kernel(name)); }
CALL(_cudaFuncSetAttribute, void* kernel, int attribute, int value) { return set_attribute(kernel, attribute, value); }
CALL(_cudaKernelSetAttributeForDevice, void* kernel, int attribute, int value) { return set_attribute(kernel, attribute, value); }
CALL(_cudaLaunchKernelEx, cudaLaunchConfig_t* how, void* kernel) {
  return LAUNCH(kernel, how->gridDim, how->blockDim, how->dynamicSmemBytes);
}
// The limits that cuda.h gives for every tensor map.
CALL(cuTensorMapEncodeTiled, void*, int, unsigned rank, size_t address, uint64_t* sizes, uint64_t* strides, unsigned* box) {
  if (!rank || rank > 5 || address % 16) return fail(1, "a tensor map of rank %u at %zx", rank, address);
  for (unsigned axis = 0; axis < rank; axis++) {
    if (!sizes[axis] || sizes[axis] > uint64_t{1} << 32 || !box[axis] || box[axis] > 256)
      return fail(1, "a tensor map's axis %u has %lu elements in boxes of %u", axis, sizes[axis], box[axis]);
    if (axis && (strides[axis - 1] % 16 || strides[axis - 1] >> 40))
      return fail(1, "a tensor map's axis %u has a stride of %lu bytes", axis, strides[axis - 1]);
  }
  return 0;
}

// Libraries look these up before they know whether they will call them.
#define REFUSES(name) CALL(name) { return fail(801, "%s is not simulated", #name); }
REFUSES(cuCtxFromGreenCtx) REFUSES(cuDevResourceGenerateDesc) REFUSES(cuDevSmResourceSplitByCount)
REFUSES(cuDeviceGetDevResource) REFUSES(cuGreenCtxCreate) REFUSES(cuGreenCtxDestroy)
REFUSES(cuGreenCtxStreamCreate) REFUSES(cuMemExportToShareableHandle) REFUSES(cuMemGetAddressRange)
REFUSES(cuMemGetAllocationPropertiesFromHandle) REFUSES(cuMemImportFromShareableHandle)
REFUSES(cuMemRetainAllocationHandle) REFUSES(cuMulticastAddDevice) REFUSES(cuMulticastBindMem)
REFUSES(cuMulticastCreate) REFUSES(cuMulticastUnbind) REFUSES(cuStreamWriteValue32) REFUSES(cuCtxGetLimit)
REFUSES(cuCtxSetLimit) REFUSES(cuOccupancyMaxActiveClusters) REFUSES(cuTensorMapEncodeIm2col)
REFUSES(cuCtxResetPersistingL2Cache) REFUSES(cuLaunchCooperativeKernel) REFUSES(cuModuleGetGlobal_v2)
REFUSES(cuStreamSetAttribute)

// cuBLAS is closed and needs a real driver, so each product counts as a launch and none of its checks run.
#define MULTIPLIES(name)                              \
  CALL(name) {                                        \
    static void* kernel = (void*)new_kernel(#name);   \
    return LAUNCH(kernel, dim3(), dim3(), 0);         \
  }
MULTIPLIES(cublasGemmEx) MULTIPLIES(cublasGemmStridedBatchedEx) MULTIPLIES(cublasSgemm_v2) MULTIPLIES(cublasSgemv_v2)
MULTIPLIES(cublasSgemmStridedBatched) MULTIPLIES(cublasDgemm_v2) MULTIPLIES(cublasDgemv_v2)
MULTIPLIES(cublasLtMatmul)
CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cublasLtMatmulDescCreate) CREATES(cublasLtMatrixLayoutCreate)
CREATES(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2) SUCCEEDS(cublasLtDestroy) SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatrixLayoutDestroy) SUCCEEDS(cublasLtMatmulPreferenceDestroy) SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
CALL(cublasGetMathMode, void*, int* mode) { return give(mode, 0); }
CALL(cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, void* result, int* count) {
  memset(result, 0, 96);  // one cublasLtMatmulHeuristicResult_t
  return give(count, 1);
}
