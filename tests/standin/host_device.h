// A device whose tensors live in host memory and are relabelled as CPU for the duration of each kernel.
// Define DEVICE_TYPE, include this, and then define the two functions that say what the real device refuses.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
using namespace c10;
namespace {
void check_dtype(ScalarType type);
void check_inputs(const std::string& name, const std::vector<at::Tensor>& on_device);

const Device GPU(DEVICE_TYPE, 0), CPU(kCPU);
struct Guard : impl::NoOpDeviceGuardImpl<DEVICE_TYPE> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream exchangeStream(Stream) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
struct Gen : at::CPUGeneratorImpl {
  Gen() { device_ = GPU; }
  void label(Device d) { device_ = d; }
};
const at::Generator& default_gen() { static auto g = at::make_generator<Gen>(); return g; }
struct Impl : TensorImpl {
  static void label(const at::Tensor& t, Device d) {
    auto* i = t.unsafeGetTensorImpl();
    i->*(&Impl::device_opt_) = d;
    i->_change_backend_component_keys(d);
    if (i->has_storage()) i->unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(d);
  }
};
template <class F> void each(const IValue& v, F&& f) {
  if (v.isTensor()) { if (v.toTensor().defined()) f(v.toTensor()); }
  else if (v.isList()) for (const auto& x : v.toListRef()) each(x, f);
}
void run(const OperatorHandle& op, torch::jit::Stack* st) {
  const auto& args = op.schema().arguments();
  const auto& name = op.schema().name();
  const bool takes_host_indices = name == "aten::index" || name == "aten::_index_put_impl_";
  struct Undo { std::vector<at::Tensor> t; std::vector<at::Generator> g;
    ~Undo() { for (auto& x : t) Impl::label(x, GPU); for (auto& x : g) x.get<Gen>()->label(GPU); } } undo;
  std::vector<at::Tensor> host;
  const size_t base = st->size() - args.size();
  for (size_t i = 0; i < args.size(); i++) {
    IValue& v = (*st)[base + i];
    each(v, [&](const at::Tensor& t) {
      if (t.device().type() == DEVICE_TYPE) { undo.t.push_back(t); return; }
      TORCH_CHECK(name == "aten::copy_" || (takes_host_indices && i > 0) || t.dim() == 0,
                  "Expected all tensors to be on the same device, but found ", GPU, " and cpu in ", name);
      host.push_back(t);
    });
    if (v.isStorage()) {  // set_(storage): relabelled back through the output tensor
      TORCH_CHECK(v.toStorage().device().type() == DEVICE_TYPE, "set_: storage is not on ", GPU);
      v.toStorage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(CPU);
    }
    if (v.isDevice() && v.toDevice().type() == DEVICE_TYPE) v = CPU;
    if (args[i].name() == "dtype" && v.isInt()) check_dtype(v.toScalarType());
    if (args[i].name() == "generator") {
      if (v.isNone()) v = default_gen();
      TORCH_CHECK(v.toGenerator().device().type() == DEVICE_TYPE, "Expected a generator on ", GPU, " but found 'cpu'");
      undo.g.push_back(v.toGenerator());
    }
  }
  check_inputs(name, undo.t);
  for (auto& t : undo.t) Impl::label(t, CPU);
  for (auto& g : undo.g) g.get<Gen>()->label(CPU);
  { impl::ExcludeDispatchKeyGuard below(autocast_dispatch_keyset | autograd_dispatch_keyset_with_ADInplaceOrView);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), st); }
  for (size_t i = base; i < st->size(); i++)
    each((*st)[i], [&](const at::Tensor& t) {
      for (auto& h : host) if (h.is_same(t)) return;
      undo.t.push_back(t);
      check_dtype(t.scalar_type());
    });
}
void register_kernels(DispatchKey key) {
  static auto* lib = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (const auto& o : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(o);
    if (!op || o.name.rfind("aten::", 0) != 0) continue;
    bool extra = o.overload_name.empty() && (o.name == "aten::copy_" || o.name == "aten::convolution" || o.name == "aten::convolution_backward");
    if (!extra && !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    lib->impl((o.overload_name.empty() ? o.name : o.name + "." + o.overload_name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run>());
  }
}
}  // namespace
