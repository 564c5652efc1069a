// Reports the ATen ops that write to a tensor, by the hooks that PyTorch has for profilers.
#pragma once

class Writes {
 public:
  using Before = void (*)(const at::Tensor& written);
  using After = void (*)();

  // On this thread, until `stop`.
  static void observe(Before before, After after) {
    if (handle_) return;
    before_ = before, after_ = after;
    auto callback = at::RecordFunctionCallback(begin, end).needsInputs(true).scopes({at::RecordScope::FUNCTION});
    handle_ = at::addThreadLocalCallback(callback);
  }
  static void stop() {
    if (handle_) at::removeCallback(std::exchange(handle_, 0));
  }

  // For as long as one lives, nothing is reported.
  struct Pause {
    Pause() { pauses_++; }
    ~Pause() { pauses_--; }
  };

 private:
  // The ops that one of ATen's calls in turn are its own affair, and run below autograd.
  struct Running : at::ObserverContext, Pause {
    bool writes = false;
  };

  static std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& call) {
    if (!handle_ || pauses_) return nullptr;  // another thread may have inherited the hooks
    const auto name = call.operator_name();
    if (!name || name->getNamespace() != "aten") return nullptr;
    auto running = std::make_unique<Running>();
    const auto& parameters = c10::Dispatcher::singleton().findSchema(*name)->schema().arguments();
    for (size_t at = 0; at < parameters.size() && at < call.inputs().size(); at++)
      if (const auto* alias = parameters[at].alias_info(); alias && alias->isWrite()) {
        running->writes = true;
        call.inputs()[at].visit([](const at::IValue& x) { return x.isTensor() && (before_(x.toTensor()), true); });
      }
    return running;
  }

  static void end(const at::RecordFunction&, at::ObserverContext* context) {
    if (context && static_cast<Running*>(context)->writes) after_();
  }

  static inline thread_local at::CallbackHandle handle_;
  static inline thread_local int pauses_;
  static inline Before before_;
  static inline After after_;
};
