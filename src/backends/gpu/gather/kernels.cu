// edge_attention and attention_weights, whose kernels are plain ones.
#include "backends/gpu/gather/attention_weights.h"
#include "backends/gpu/gather/edge_attention.h"
#include "oarlock/extension.h"

namespace oarlock::gpu {

void add_gather_kernels(extension::Library& library) {
  library.find("edge_attention")
      .kernel<float, double, Float16, BFloat16>(kDeviceType, []<class T>(const Call& call) {
        gather::attend_along_edges<SumOf<T>>(call);
      });
  library.find("edge_attention_backward")
      .kernel<float, double, Float16, BFloat16>(
          kDeviceType,
          []<class T>(const Call& call) { gather::derive_along_edges<SumOf<T>>(call); }, {},
          {"dscore_vector=None", "dedge_features=None", "dkey_map=None", "dvalue_map=None",
           "dgains=None"});
  library.find("attention_weights")
      .kernel<float, double, Float16, BFloat16>(
          kDeviceType, []<class T>(const Call& call) { gather::attention_weights<T>(call); }, {},
          {kPlansOnHost});
  library.find("attention_weights_backward")
      .kernel<float, double, Float16, BFloat16>(
          kDeviceType,
          []<class T>(const Call& call) { gather::attention_weights_backward<T>(call); }, {},
          {kPlansOnHost, "dbias=None", "drelative_bias=None"});
}

}  // namespace oarlock::gpu
