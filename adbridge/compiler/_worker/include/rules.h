// Connects a user's rule for one __device__ function to the compiler. The arguments and the result
// travel in one struct, so that it does not matter how the ABI would pass each type.
extern "C" __attribute__((nothrow)) void adbridge_register(void* primal, void* first, void* second);

// legalise/rule_halves.py finds the pointers to halves by these.
extern "C" __attribute__((nothrow, const)) void *adbridge_half_values(const void*), *adbridge_half_derivatives(const void*);

namespace adbridge {
template <class T, class = void> constexpr bool has_halves = __is_floating_point(T) && sizeof(T) == 2;
template <class T> constexpr bool has_halves<T, enable<has_halves<decltype(T::x)> && sizeof(T) == 4>> = true;
template <class T> constexpr bool has_halves<T, enable<has_halves<decltype(T::number)>>> = true;
template <class T> T* marked(T* at, void* (*mark)(const void*)) {
  if constexpr (__is_void(T)) return at;
  else if constexpr (has_halves<__remove_cv(T)>) return (T*)mark((const void*)at);
  else return at;
}

// A half is held in a float, so that its derivative is summed in one.
struct Nothing {};
template <class T> struct Result { using type = T; };
template <> struct Result<__half> { using type = float; };
template <> struct Result<__nv_bfloat16> { using type = float; };
template <> struct Result<void> { using type = Nothing; };
template <class T> constexpr bool is_discrete = __is_integral(T) || __is_enum(T);
template <class T> constexpr bool is_discrete<T*> = is_discrete<T>;
template <class T> constexpr bool is_discrete<T&> = is_discrete<T>;

// How an argument is held, and handed on. The derivative of a const array is writable.
template <class T> struct Held {
  typename Result<T>::type value;
  T get() { return value; }
  template <class F> void with_derivative(F f) {
    __remove_const(T) own = value;
    f(own), value = own;
  }
};
template <class T> struct Held<T*> {
  T* value;
  T* get() { return marked(value, adbridge_half_values); }
  template <class F> void with_derivative(F f) { f(marked(const_cast<__remove_const(T)*>(value), adbridge_half_derivatives)); }
};
template <class T> struct Held<T&> {
  T* value;
  Held(T& given) : value(&given) {}
  T& get() { return *marked(value, adbridge_half_values); }
  template <class F> void with_derivative(F f) { f(*marked(const_cast<__remove_const(T)*>(value), adbridge_half_derivatives)); }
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
      if constexpr (is_discrete<A>) f(head.get(), rest...);
      else shadow.head.with_derivative([&](auto&& derivative) { f(head.get(), derivative, rest...); });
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
      else {
        R result{};
        auto tape = Rule::forward(a..., result);
        return call->result = result, tape;
      }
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
      else Rule::reverse(taped->tape, a..., R(shadow->result)), shadow->result = 0;
    });
    shadow->arguments.add(taped->shadows);
    __builtin_free(taped);
  }
#else
  static void tangent(Call* call, Call* shadow) {
    call->arguments.pairs(shadow->arguments, [&](auto&&... a) {
      if constexpr (__is_void(R)) Rule::tangent(a...);
      else {
        R result{}, slope{};
        Rule::tangent(a..., result, slope), call->result = result, shadow->result = slope;
      }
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
