// A stand-in "cuda" device for Linux CPU wheels. Load BEFORE `import torch`.
#define DEVICE_TYPE c10::DeviceType::CUDA
#include "host_device.h"
#include <ATen/detail/CUDAHooksInterface.h>
#include <set>
extern "C" { int standin_has_bf16 = 1; }
namespace {
using Names = const std::set<std::string>;
Names PRODUCTS{"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm", "aten::convolution",
               "aten::_scaled_dot_product_flash_attention_for_cpu"};
Names NORMS{"aten::native_layer_norm", "aten::native_group_norm"};  // The CPU's take fp32 weights with half inputs.
Names TAKES_FP8{"aten::copy_", "aten::cat", "aten::fill_", "aten::zero_", "aten::view", "aten::as_strided",
                "aten::_reshape_alias", "aten::set_"};
void check_dtype(ScalarType) {}
void check_inputs(const std::string& name, const std::vector<at::Tensor>& inputs) {
  const bool is_product = PRODUCTS.count(name);
  for (auto& t : inputs) {
    TORCH_CHECK(!(is_product || NORMS.count(name)) || t.dtype() == inputs[0].dtype(), "cuda stand-in: mixed dtypes in ", name);
    TORCH_CHECK(standin_has_bf16 || !is_product || t.scalar_type() != kBFloat16, "cuda stand-in: this card has no bf16 for ", name);
    TORCH_CHECK(!isFloat8Type(t.scalar_type()) || TAKES_FP8.count(name), "cuda stand-in: ", name, " is not implemented for fp8");
  }
}
}  // namespace
namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_gen(); }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<Gen>(); }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
extern "C" void standin_register() { register_kernels(DispatchKey::CUDA); }
extern "C" void standin_seed(uint64_t seed) { at::Generator(default_gen()).set_current_seed(seed); }
extern "C" void standin_random_state(at::TensorImpl* state, bool write) {
  auto tensor = at::Tensor(intrusive_ptr<TensorImpl, UndefinedTensorImpl>::reclaim_copy(state));
  if (write) at::Generator(default_gen()).set_state(tensor);
  else tensor.copy_(default_gen().get_state());
}
