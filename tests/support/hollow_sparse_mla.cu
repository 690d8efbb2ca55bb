// Takes the place of FlashInfer's sparse attention kernels, so that its plans and checks build in seconds.

#include <sparse_mla_sm120/attention_dispatch.h>

namespace flashinfer::sparse_mla_sm120 {

using execution::AttentionParams;
using execution::ExecutionPlan;

__global__ void sparse_mla() {}

static cudaError_t launch(const ExecutionPlan& plan, cudaStream_t stream) {
  cudaFuncSetAttribute(sparse_mla, cudaFuncAttributeMaxDynamicSharedMemorySize, plan.shared_bytes);
  sparse_mla<<<1, plan.block_threads, plan.shared_bytes, stream>>>();
  return cudaGetLastError();
}

PrefillLaunchResult dispatch_prefill(const AttentionParams&, const ExecutionPlan& plan, cudaStream_t stream) {
  return {launch(plan, stream), "launch"};
}

cudaError_t dispatch_dsv32(const AttentionParams&, const ExecutionPlan& plan, cudaStream_t stream) {
  return launch(plan, stream);
}

cudaError_t dispatch_decode(const AttentionParams&, const ExecutionPlan& plan, cudaStream_t stream) {
  return launch(plan, stream);
}

}  // namespace flashinfer::sparse_mla_sm120
