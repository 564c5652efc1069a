// A launch on the CPU as an XLA custom call.
// The call's one attribute is its descriptor, whose buffers are the arguments and then the results.
extern "C" __attribute__((used)) void* adbridge_handle(xla::Frame* frame, Kernel* kernel) {
  if (xla::describes_itself(frame)) return nullptr;
  const long given = frame->arguments.count, count = given + frame->results.count;
  char* buffers[count];
  for (long i = 0; i < count; i++)
    buffers[i] = (i < given ? frame->arguments.items[i] : frame->results.items[i - given])->data;
  const auto* descriptor = (const Descriptor*)frame->attributes.items[0]->data;
  for (long i = 0; i < descriptor->count; i++)
    if (const Entry& entry = descriptor->entries[i];
        entry.origin == BUFFER && entry.value >= given && descriptor->can_repeat)  // else it is not new
      prefer_huge_pages(buffers[entry.value], entry.bytes);
  const char* message = nullptr;
  if (adbridge_launch(kernel, descriptor, buffers, &message)) return nullptr;
  xla::Failure failure{{sizeof failure}, "adbridge: a kernel's launch ran out of memory. Use smaller "
                       "arrays, or shorter loops: a pullback stores the values of every iteration.",
                       xla::RESOURCE_EXHAUSTED};
  if (message) failure.message = message, failure.code = xla::INVALID_ARGUMENT;
  return frame->api->new_error(&failure);
}
