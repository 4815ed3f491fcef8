// The device guard, allocator and generator that a CPU build of torch lacks. They call back into memory.Driver.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
using namespace c10;
static int64_t (*python)(const char*, int64_t, int64_t, char*);
static int devices;
static thread_local DeviceIndex current;
static thread_local StreamId streams[64];
static std::mutex lock;
static std::vector<void*> freed;  // Python collects these: it cannot be called while an exception unwinds.
static int64_t ask(const char* what, int64_t a = 0, int64_t b = 0) {
  char error[1024] = "";
  int64_t answer = python(what, a, b, error);
  TORCH_CHECK(!*error, error);
  return answer;
}
static DeviceIndex number(DeviceIndex index) { return index < 0 ? current : index; }
static Stream stream(Device d, StreamId id) { return Stream(Stream::UNSAFE, Device(kCUDA, number(d.index())), id); }
static int64_t key(Stream s) { return 100 * s.device_index() + s.id(); }
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, current); }
  void uncheckedSetDevice(Device d) const noexcept override { current = number(d.index()); }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < devices, "CUDA error: invalid device ordinal"); uncheckedSetDevice(d); }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  DeviceIndex deviceCount() const noexcept override { return devices; }
  Stream getStream(Device d) const noexcept override { return stream(d, streams[number(d.index())]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int) const override { static int made; return stream(d, 1 + made++ % 32); }
  Stream exchangeStream(Stream s) const noexcept override {
    return stream(s.device(), std::exchange(streams[s.device_index()], s.id())); }
  void record(void** e, const Stream& s, DeviceIndex, EventFlag) const override { *e = (void*)ask("record", key(s)); }
  void block(void* e, const Stream& s) const override { if (e) ask("wait", key(s), (int64_t)e); }
  bool queryEvent(void* e) const override { synchronizeEvent(e); return true; }
  void synchronizeEvent(void* e) const override { if (e) ask("finish_event", (int64_t)e); }
  void synchronizeStream(const Stream& s) const override { ask("finish", key(s)); }
  void synchronizeDevice(DeviceIndex index) const override { ask("finish_device", number(index)); }
} guard;
struct Memory : Allocator {
  bool pinned;
  Memory(bool pinned) : pinned(pinned) {}
  static void release(void* p) { std::lock_guard held(lock); freed.push_back(p); }
  DataPtr allocate(size_t size) override {
    void* p = size ? (void*)ask("allocate", size, pinned ? -1 : key(guard.getStream(guard.getDevice()))) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, p || !size, "CUDA out of memory. Tried to allocate ", size, " bytes.");
    return {p, p, release, pinned ? Device(kCPU) : guard.getDevice()};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} memory(false), pinned_memory(true);
struct Philox : GeneratorImpl {
  using State = std::array<uint64_t, 2>;  // The seed and the offset.
  std::shared_ptr<State> state;
  Philox(DeviceIndex index, std::shared_ptr<State> state = std::make_shared<State>(State{default_rng_seed_val}))
      : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)), state(state) {}
  void set_current_seed(uint64_t seed) override { if (seed != current_seed()) ask("reseed"); *state = {seed, 0}; }
  uint64_t current_seed() const override { return (*state)[0]; }
  uint64_t seed() override { set_current_seed(c10::detail::getNonDeterministicRandom()); return current_seed(); }
  void set_offset(uint64_t offset) override { (*state)[1] = offset; }
  uint64_t get_offset() const override { return (*state)[1]; }
  void set_state(const TensorImpl& from) override {
    at::detail::check_rng_state(from); TORCH_CHECK(from.numel() == 16, "RNG state is wrong size");
    memcpy(state->data(), from.data(), 16); }
  intrusive_ptr<TensorImpl> get_state() const override {
    auto to = at::detail::empty_cpu({16}, kByte); memcpy(to.data_ptr(), state->data(), 16);
    return to.getIntrusivePtr(); }
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override { state = ((Philox&)*other).state; }
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return make_intrusive<Philox>(device_.index(), state); }
  Philox* clone_impl() const override { return new Philox(device_.index(), std::make_shared<State>(*state)); }
};
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return devices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* p) const override { return ask("is_pinned", (int64_t)p); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Philox>(index); }
};
static at::Tensor strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> type, std::optional<Layout>,
                          std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  DeviceGuard there(device.value_or(kCUDA));
  return at::detail::empty_strided_generic(size, stride, &memory, DispatchKeySet(DispatchKey::CUDA),
                                           dtype_or_default(type));
}
static at::Tensor dense(IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout> layout,
                        std::optional<Device> device, std::optional<bool> pin, std::optional<MemoryFormat> format) {
  return strided(size, at::detail::empty_meta(size, kByte, format).strides(), type, layout, device, pin);
}
TORCH_LIBRARY_IMPL(aten, CUDA, m) { m.impl("empty.memory_format", dense); m.impl("empty_strided", strided); }
extern "C" void start(decltype(python) callback, int count) {
  python = callback, devices = count;
  impl::device_guard_impl_registry[(int)kCUDA] = &guard;
  SetAllocator(kCUDA, &memory);
  new ((void*)&at::detail::getCUDAHooks()) Hooks;  // torch has already cached the CPU build's empty hooks.
}
extern "C" int64_t current_stream(int index) { return key(guard.getStream(Device(kCUDA, index))); }
extern "C" void* next_freed() {
  std::lock_guard held(lock);
  if (freed.empty()) return nullptr;
  void* p = freed.back(); freed.pop_back(); return p;
}
extern "C" void swap_memory(StorageImpl* a, StorageImpl* b) {
  size_t size = a->nbytes(); a->set_nbytes(b->nbytes()); b->set_nbytes(size);
  std::swap(a->mutable_data_ptr(), b->mutable_data_ptr());
}
