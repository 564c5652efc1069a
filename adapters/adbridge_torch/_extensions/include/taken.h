// The tensors whose addresses a call has taken, while none of them needs Python's attention.
// A launch on such tensors has a key, under which Python remembers its plan.
#pragma once

class Taken {
 public:
  struct Entry {
    at::Tensor tensor;
    uintptr_t address, low, high;  // the last two bound its storage
  };

  void begin(bool is_on_cpu) { is_simple_ = is_on_cpu; }
  void end() { entries_.clear(), told_ = 0, is_simple_ = false; }

  // Null if Python must give the address. So it must from then on.
  void* take(const at::Tensor& x) {
    if (!(is_simple_ = is_simple_ && is_plain(x))) return nullptr;
    if (!x.numel()) return nullptr;
    const auto low = (uintptr_t)x.storage().mutable_data();
    const Entry own{x, low + x.storage_offset() * x.itemsize(), low, low + x.storage().nbytes()};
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

  // Adds all that a plan depends on of this pointer. `earlier` has the launch's other tensors.
  bool describe(uintptr_t address, std::string& key, std::vector<at::Tensor>& earlier) const {
    const Entry* x = address ? find(address) : nullptr;
    if (!is_simple_ || (address && !(x && is_plain(x->tensor)))) return false;
    size_t numbers[6] = {};
    if (x) {
      const auto shares = [&](const at::Tensor& y) { return y.defined() && y.is_alias_of(x->tensor); };
      numbers[0] = 1 + size_t(x->tensor.scalar_type());
      numbers[1] = std::find_if(earlier.begin(), earlier.end(), shares) - earlier.begin();
      numbers[2] = address - x->low, numbers[3] = x->address - x->low, numbers[4] = x->tensor.storage().nbytes();
      for (int64_t axis = 0; axis < x->tensor.dim(); axis++) numbers[5] += (x->tensor.size(axis) - 1) * x->tensor.stride(axis);
    }
    key.append((const char*)numbers, sizeof numbers);
    earlier.push_back(x ? x->tensor : at::Tensor());
    return true;
  }

 private:
  static constexpr size_t MOST = 64;  // as each search goes through them all

  static const at::TensorBase& root(const at::Tensor& x) { return x.is_view() ? x._base() : x; }

  static bool is_plain(const at::Tensor& x) {
    using enum c10::DispatchKey;
    constexpr c10::DispatchKeySet USUAL({CPU, AutogradCPU, ADInplaceOrView, AutocastCPU});
    const bool is_active = (x.requires_grad() && c10::GradMode::is_enabled()) || x._fw_grad(0).defined();
    return USUAL.has_all(x.key_set()) && !is_active && THPVariable_CheckExact(py::cast(x).ptr());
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
