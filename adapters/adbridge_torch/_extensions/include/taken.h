// The tensors whose addresses a call has taken, while none of them needs Python's attention.
// A launch on such tensors has a key, under which Python remembers its plan.
#pragma once

// `x.storage()` is host code's, and takes the address.
const c10::Storage& storage_of(const at::TensorBase& x) { return x.unsafeGetTensorImpl()->storage(); }

class Taken {
 public:
  struct Entry {
    at::Tensor tensor;
    uintptr_t address, low, high;  // the last two bound its storage
    bool is_watched = false;
  };

  void begin(bool is_on_cpu) { is_simple_ = is_on_cpu; }
  void end() { entries_.clear(), told_ = 0, is_simple_ = false; }

  // Null if Python must give the address. So it must from then on.
  void* take(const at::Tensor& x) {
    if (!(is_simple_ = is_simple_ && is_plain(x))) return nullptr;
    if (!x.numel()) return nullptr;
    const auto low = (uintptr_t)storage_of(x).mutable_data();
    const Entry own{x, low + x.storage_offset() * x.itemsize(), low, low + storage_of(x).nbytes()};
    if (const Entry* known = at(own.address); known && known->tensor.is_same(x)) return (void*)own.address;
    for (const Entry& other : entries_)
      if (other.low < own.high && own.low < other.high && !root(other.tensor).is_same(root(x))) is_simple_ = false;
    if (!(is_simple_ = is_simple_ && entries_.size() < MOST)) return nullptr;
    return (void*)entries_.emplace_back(own).address;
  }

  // Those that Python has not heard of yet.
  std::vector<at::Tensor> news() {
    std::vector<at::Tensor> found;
    for (; told_ < entries_.size(); told_++) found.push_back(entries_[told_].tensor);
    return found;
  }

  // Calls `watch(start, end)` for the storage of each that has come to have a derivative.
  template <class F> void watch_active(F watch) {
    for (Entry& x : entries_)
      if (!x.is_watched && (x.is_watched = is_active(x.tensor) || x.tensor._fw_grad(0).defined())) watch(x.low, x.high);
  }

  using Watched = std::tuple<at::Tensor, uintptr_t, uintptr_t, uintptr_t>;  // as an `Entry` begins

  std::vector<Watched> watched() const {
    std::vector<Watched> found;
    for (const Entry& x : entries_)
      if (x.is_watched) found.emplace_back(x.tensor, x.address, x.low, x.high);
    return found;
  }

  // Adds all that a plan or a wiring depends on of this pointer. `earlier` has the launch's other tensors.
  bool describe(uintptr_t address, std::string& key, std::vector<at::Tensor>& earlier) const {
    const Entry* x = address ? find(address) : nullptr;
    if (!is_simple_ || (address && !(x && is_plain(x->tensor)))) return false;
    append(key, x != nullptr);
    if (x) {
      const auto shares = [&](const at::Tensor& y) { return y.defined() && y.is_alias_of(x->tensor); };
      append(key, std::find_if(earlier.begin(), earlier.end(), shares) - earlier.begin());
      append(key, address - x->low), append(key, x->address - x->low), append(key, storage_of(x->tensor).nbytes());
      append_layout(key, x->tensor), append(key, x->tensor.is_view());
      if (x->tensor.is_view()) append_layout(key, root(x->tensor));
    }
    earlier.push_back(x ? x->tensor : at::Tensor());
    return true;
  }

 private:
  static constexpr size_t MOST = 64;  // as each search goes through them all

  static const at::TensorBase& root(const at::Tensor& x) { return x.is_view() ? x._base() : x; }

  static bool is_active(const at::TensorBase& x) { return x.requires_grad() && c10::GradMode::is_enabled(); }

  static bool is_plain(const at::Tensor& x) {
    using enum c10::DispatchKey;
    constexpr c10::DispatchKeySet USUAL({CPU, AutogradCPU, ADInplaceOrView, AutocastCPU});
    const bool is_own_leaf = is_active(x) && !root(x).requires_grad();  // a view can be
    return USUAL.has_all(x.key_set()) && !is_own_leaf && !x._fw_grad(0).defined() &&
           THPVariable_CheckExact(py::cast(x).ptr());
  }

  static void append(std::string& key, size_t number) { key.append((const char*)&number, sizeof number); }

  static void append_layout(std::string& key, const at::TensorBase& x) {
    append(key, size_t(x.scalar_type())), append(key, is_active(x)), append(key, x.storage_offset()), append(key, x.dim());
    for (int64_t axis = 0; axis < x.dim(); axis++) append(key, x.size(axis)), append(key, x.stride(axis));
  }

  const Entry* at(uintptr_t address) const {
    const auto found = std::find_if(entries_.rbegin(), entries_.rend(), [&](auto& x) { return x.address == address; });
    return found == entries_.rend() ? nullptr : &*found;
  }

  // Null where several would do, as addresses.py then chooses.
  const Entry* find(uintptr_t address) const {
    if (const Entry* exact = at(address)) return exact;
    const auto has = [&](const Entry& x) { return x.low <= address && address <= x.high; };
    if (std::count_if(entries_.begin(), entries_.end(), has) != 1) return nullptr;
    return &*std::find_if(entries_.begin(), entries_.end(), has);
  }

  std::vector<Entry> entries_;
  size_t told_ = 0;
  bool is_simple_ = false;
};
