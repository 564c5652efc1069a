// Connects a user's rule for one __device__ function to Enzyme, whose own convention depends on
// how the ABI passes each type. Here the arguments and the result travel in one struct instead.
extern "C" __attribute__((nothrow)) void adbridge_register(void* primal, void* first, void* second);

namespace adbridge {
struct Nothing {};
template <class T> struct Result { using type = T; };
template <> struct Result<void> { using type = Nothing; };
template <class T> constexpr bool is_discrete = __is_integral(T) || __is_enum(T);
template <class T> constexpr bool is_discrete<T*> = is_discrete<T>;
template <class T> constexpr bool is_discrete<T&> = is_discrete<T>;

// How an argument is held, and handed on. The derivative of a const array is writable.
template <class T> struct Held {
  T value;
  T& get() { return value; }
  T& derivative() { return value; }
};
template <class T> struct Held<T*> {
  T* value;
  T* get() { return value; }
  __remove_const(T)* derivative() { return const_cast<__remove_const(T)*>(value); }
};
template <class T> struct Held<T&> {
  T* value;
  Held(T& given) : value(&given) {}
  T& get() { return *value; }
  __remove_const(T)& derivative() { return *const_cast<__remove_const(T)*>(value); }
};

template <class... A> struct Arguments {
  template <class F> auto values(F f) { return f(); }
  template <class F> auto pairs(Arguments&, F f) { return f(); }
  void clear() {}
  void add(Arguments&) {}
};
template <class A, class... Rest> struct Arguments<A, Rest...> {
  Held<A> head;
  Arguments<Rest...> tail;
  Arguments(A first, Rest... rest) : head{first}, tail{rest...} {}
  template <class F> auto values(F f) {
    return tail.values([&](auto&&... rest) { return f(head.get(), rest...); });
  }
  // Each value, followed by its derivative if it has one.
  template <class F> auto pairs(Arguments& shadow, F f) {
    return tail.pairs(shadow.tail, [&](auto&&... rest) {
      if constexpr (is_discrete<A>) return f(head.get(), rest...);
      else return f(head.get(), shadow.head.derivative(), rest...);
    });
  }
  // For numbers passed by value: zero their derivatives, or add another's to them.
  void clear() {
    if constexpr (__is_floating_point(A)) head.value = 0;
    tail.clear();
  }
  void add(Arguments& other) {
    if constexpr (__is_floating_point(A)) head.value += other.head.value;
    tail.add(other.tail);
  }
  static_assert(!__is_class(A), "a function with a rule takes structs by reference or pointer");
};

template <class Rule, class Plain, class R, class... A> struct Hook {
  struct Call {
    Arguments<A...> arguments;
    typename Result<R>::type result;
  };
  __attribute__((noinline)) static void primal(Call* call) {
    auto plain = [](auto&&... a) { return Argument<Plain>().value(a...); };
    if constexpr (__is_void(R)) call->arguments.values(plain);
    else call->result = call->arguments.values(plain);
  }
#ifdef ADBRIDGE_REVERSE
  static auto forward(Call* call) {
    return call->arguments.values([&](auto&&... a) {
      if constexpr (__is_void(R)) return Rule::forward(a...);
      else return Rule::forward(a..., call->result);
    });
  }
  // The caller's Call is reused when this runs in a loop, so the tape keeps its own copy.
  template <class Tape> struct Taped {
    Arguments<A...> arguments, shadows;
    Tape tape;
  };
  static void* augmented(Call* call, Call* shadow) {
    auto taped = (Taped<decltype(forward(call))>*)__builtin_malloc(sizeof(Taped<decltype(forward(call))>));
    taped->arguments = call->arguments, taped->shadows = shadow->arguments;
    taped->shadows.clear();
    taped->tape = forward(call);
    return taped;
  }
  static void reverse(Call* call, Call* shadow, void* tape) {
    auto taped = (Taped<decltype(forward(call))>*)tape;
    taped->arguments.pairs(taped->shadows, [&](auto&&... a) {
      if constexpr (__is_void(R)) Rule::reverse(taped->tape, a...);
      else Rule::reverse(taped->tape, a..., shadow->result), shadow->result = 0;
    });
    shadow->arguments.add(taped->shadows);
    __builtin_free(taped);
  }
#else
  static void tangent(Call* call, Call* shadow) {
    call->arguments.pairs(shadow->arguments, [&](auto&&... a) {
      if constexpr (__is_void(R)) Rule::tangent(a...);
      else Rule::tangent(a..., call->result, shadow->result);
    });
  }
#endif
  static R run(A... a) {
    static_assert(__is_void(R) || __is_floating_point(R), "a rule needs a float or void result");
#ifdef ADBRIDGE_REVERSE
    adbridge_register((void*)primal, (void*)augmented, (void*)reverse);
#else
    adbridge_register((void*)primal, (void*)tangent, nullptr);
#endif
    Call call{{a...}, {}};
    primal(&call);
    if constexpr (!__is_void(R)) return call.result;
  }
};
}  // namespace adbridge
