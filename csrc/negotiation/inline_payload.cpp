#include "negotiation/inline_payload.h"

#include "common/wire.h"
#include "ops/executor.h"

namespace hpcdl {
namespace {

// On the wire, `partials` is cut to the length in use.
struct InlinePayload {
  explicit InlinePayload(std::string_view text) : bytes(text.size() - 2) {
    Reader reader(text);
    reduction.dtype = reader.get<DType>();
    reduction.op = reader.get<ReduceOp>();
    text.copy(partials, bytes, 2);
  }
  InlinePayload(const Reduction& reduction, size_t bytes) : reduction(reduction), bytes(bytes) {}

  size_t elements() const { return bytes / element_bytes(reduction.dtype, Form::Partial); }
  void write(std::string& text) const {
    put(text, reduction.dtype, reduction.op);
    text.append(partials, bytes);
  }

  Reduction reduction{};
  size_t bytes;
  alignas(kCacheLine) char partials[kInlineBytes];
};

}  // namespace

void write_inline_payload(const Operation& operation, std::string& text) {
  text.clear();
  if (operation.kind != Kind::Allreduce || operation.op == ReduceOp::Adasum || operation.gpu ||
      operation.tensors.size() != 1) {
    return;
  }
  const Tensor& tensor = operation.tensors[0];
  const Reduction reduction = reduction_of(operation, tensor, 1);
  const size_t bytes = tensor.elements() * element_bytes(reduction.dtype, Form::Partial);
  if (bytes == 0 || bytes > kInlineBytes) return;
  InlinePayload payload(reduction, bytes);
  reduce({payload.reduction, Form::Tensor, Form::Partial, &tensor.input, 1, payload.partials,
          tensor.elements()});
  payload.write(text);
}

void merge_inline_payloads(std::string_view lower, std::string_view higher, std::string& merged) {
  InlinePayload sum(lower);
  const InlinePayload other(higher);
  const char* const sources[] = {sum.partials, other.partials};
  reduce({sum.reduction, Form::Partial, Form::Partial, sources, 2, sum.partials, sum.elements()});
  sum.write(merged);
}

void deliver_inline_payload(std::string_view text, size_t members, Operation& operation) {
  const InlinePayload payload(text);
  const Tensor& tensor = operation.tensors[0];
  const char* const partials = payload.partials;
  reduce({reduction_of(operation, tensor, members), Form::Partial, Form::Tensor, &partials, 1,
          tensor.output, tensor.elements()});
}

}  // namespace hpcdl
