// sparse_attention and selected_attention, which differ only in their plans.
#include <memory>

#include "backends/gpu/attention/backward.h"
#include "backends/gpu/attention/passes.h"
#include "backends/gpu/attention/redone_panels.h"
#include "backends/gpu/attention/starting.h"
#include "oarlock/extension.h"

namespace oarlock::gpu {
namespace attention {
namespace {

template <class T>
void forward(const Call& call, bool has_indices) {
  if (call.output("lse").size() == 0) return;
  Planner planner(call, has_indices);
  Job<T> job = with_joined_heads(start_job<T>(call, planner), planner);
  job.results[1] = results_in<T>(call.output("out"));
  job.lse = call.output<SumOf<T>>("lse").data();
  add_plan<Pass::kForward>(call, planner, job);
  run_pass<Pass::kForward>(call, job);
  planner.spoil_bad_rows("out", "lse");
}

__global__ void read_redone_panels(RedonePanels* counts) {
  if (thread_index() == 0) *counts = redone_panels;
}

}  // namespace
}  // namespace attention

void add_attention_kernels(extension::Library& library) {
  library.find("sparse_attention")
      .kernel<float, double, Float16, BFloat16>(
          kDeviceType, []<class T>(const Call& call) { attention::forward<T>(call, false); },
          extension::kStrided,
          {kPlansOnHost, "compute", "pattern_of_key_heads", "key_range", "pattern=None",
           "relative_bias"});
  library.find("sparse_attention_backward")
      .kernel<float, double, Float16, BFloat16>(
          kDeviceType, []<class T>(const Call& call) { attention::backward<T>(call, false); },
          extension::kStrided,
          {kPlansOnHost, "compute", "pattern_of_key_heads", "key_range", "pattern=None",
           "relative_bias", "dbias=None", "drelative_bias=None"});
  library.find("selected_attention")
      .kernel<float, double, Float16, BFloat16>(
          kDeviceType, []<class T>(const Call& call) { attention::forward<T>(call, true); },
          extension::kStrided);
  library.find("selected_attention_backward")
      .kernel<float, double, Float16, BFloat16>(
          kDeviceType, []<class T>(const Call& call) { attention::backward<T>(call, true); },
          extension::kStrided);
}

}  // namespace oarlock::gpu

/// For tests: writes the two counts of RedonePanels, once the device has done all that is queued.
/// It returns false if the device fails.
extern "C" OARLOCK_ABI_EXPORT bool oarlock_count_redone_panels(int device, uint64_t* counts) {
  using namespace oarlock::gpu;
  using attention::RedonePanels;
  try {
    const Queue queue(device, nullptr);
    check(OARLOCK_GPU(DeviceSynchronize)(), "finish the queued work");
    const std::shared_ptr<void> copy = allocate_lasting(device, sizeof(RedonePanels));
    Queue(device, side_stream(device)).synchronize();
    queue.launch(attention::read_redone_panels, threads_for(1),
                 static_cast<RedonePanels*>(copy.get()));
    queue.download(counts, copy.get(), sizeof(RedonePanels));
    return true;
  } catch (const oarlock::Error&) {
    return false;
  }
}
