#include "kernels/torch/attention.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <array>
#include <cstdint>
#include <tuple>

#include "kernels/attention/attention.h"
#include "kernels/torch/arguments.h"
#include "kernels/torch/dispatch.h"

namespace stillvox::ops {
namespace {

using at::IntArrayRef;
using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Outputs = std::tuple<Tensor, Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

constexpr char kForward[] = "stillvox::_neighborhood_attention3d_forward";
constexpr char kLiveForward[] = "stillvox::_neighborhood_attention3d_live_forward";
constexpr char kBackward[] = "stillvox::_neighborhood_attention3d_backward";

void CheckRank(const Tensor& q) {
  TORCH_CHECK_VALUE(q.dim() == 6, "q is ", q.sym_sizes(), "; it must be (n, heads, z, y, x, d)");
}

// The checked arguments of one call, and the copies that it has had to make.
class Call {
 public:
  Call(const Tensor& q, const Tensor& k, const Tensor& v, IntArrayRef window,
       const OptionalTensor& bias, bool shift, IntArrayRef dilation, const OptionalTensor& mask)
      : guard_(q.device()), q_(q) {
    CheckRank(q);
    spec = {.type = DataTypeOf(q),
            .batch = q.size(0),
            .heads = q.size(1),
            .extent = {q.size(2), q.size(3), q.size(4)},
            .head_size = q.size(5),
            .window = PerAxis(window, "window"),
            .dilation = PerAxis(dilation, "dilation"),
            .edge = shift ? kernels::AttentionEdge::kShift : kernels::AttentionEdge::kCut};
    RefuseIfFailed(kernels::CheckAttention(spec));
    inputs = {.q = Read(q, "q"), .k = Read(k, "k"), .v = Read(v, "v")};
    if (IsGiven(bias)) ReadBias(*bias);
    if (IsGiven(mask)) {
      CheckLike(*mask, "mask", q, {q.size(0), q.size(2), q.size(3), q.size(4)}, at::kBool);
      inputs.key_mask = static_cast<const uint8_t*>(Contiguous(*mask));
    }
  }

  kernels::HeadArray<const void*> Read(const Tensor& tensor, const char* name) {
    CheckLike(tensor, name, q_, q_.sizes(), q_.scalar_type());
    auto bits = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    for (int axis = 0; axis < 5; ++axis) bits |= Stride(tensor, axis) * tensor.element_size();
    const bool in_place = tensor.stride(5) == 1 && bits % 16 == 0;
    const Tensor& held =
        held_.emplace_back(in_place ? tensor : tensor.clone(at::MemoryFormat::Contiguous));
    return ArrayOf(held, held.const_data_ptr());
  }

  static kernels::HeadArray<void*> Write(const Tensor& tensor) {
    return ArrayOf(tensor, tensor.mutable_data_ptr());
  }

  const void* Contiguous(const Tensor& tensor) {
    return held_.emplace_back(tensor.contiguous()).const_data_ptr();
  }

  kernels::AttentionSpec spec;
  kernels::AttentionInputs inputs;

 private:
  // torch leaves any number in the stride of an axis of one.
  static int64_t Stride(const Tensor& tensor, int axis) {
    return tensor.size(axis) == 1 ? 0 : tensor.stride(axis);
  }

  template <typename Pointer>
  static kernels::HeadArray<Pointer> ArrayOf(const Tensor& tensor, Pointer data) {
    return {data,
            Stride(tensor, 0),
            Stride(tensor, 1),
            {Stride(tensor, 2), Stride(tensor, 3), Stride(tensor, 4)}};
  }

  void ReadBias(const Tensor& bias) {
    const auto [z, y, x] = spec.window;
    const std::array slot = {spec.heads, z * y * x};
    const std::array relative = {spec.heads, 2 * z - 1, 2 * y - 1, 2 * x - 1};
    TORCH_CHECK_VALUE(bias.sizes().equals(slot) || bias.sizes().equals(relative), "bias is ",
                      bias.sizes(), "; it must be ", IntArrayRef(slot), " by window slot or ",
                      IntArrayRef(relative), " by relative position");
    CheckLike(bias, "bias", q_, bias.sizes(), AccumulatorOf(q_));
    spec.bias = bias.dim() == 2 ? kernels::AttentionBias::kSlot : kernels::AttentionBias::kRelative;
    inputs.bias = Contiguous(bias);
  }

  c10::DeviceGuard guard_;
  Tensor q_;
  c10::SmallVector<Tensor, 8> held_;
};

// A tensor of q's shape with the heads beside the channels in memory.
Tensor EmptyHeads(const Tensor& q) {
  const c10::SymIntArrayRef s = q.sym_sizes();
  const c10::SymInt x_stride = s[1] * s[5];
  const c10::SymInt y_stride = x_stride * s[4];
  const c10::SymInt z_stride = y_stride * s[3];
  return q.new_empty_strided_symint(s, {z_stride * s[2], s[5], z_stride, y_stride, x_stride, 1});
}

Outputs EmptyOutputs(const Tensor& q, const Tensor&, const Tensor&, IntArrayRef,
                     const OptionalTensor&, bool, IntArrayRef, const OptionalTensor&) {
  CheckRank(q);
  return {EmptyHeads(q),
          at::empty_symint(q.sym_sizes().slice(0, 5), q.options().dtype(at::kDouble))};
}

Outputs Forward(const Tensor& q, const Tensor& k, const Tensor& v, IntArrayRef window,
                const OptionalTensor& bias, bool shift, IntArrayRef dilation,
                const OptionalTensor& mask) {
  const Call call(q, k, v, window, bias, shift, dilation, mask);
  const auto [out, log_sum_exp] = EmptyOutputs(q, k, v, window, bias, shift, dilation, mask);
  ThrowIfFailed(kernels::AttentionForward(
      call.spec, call.inputs, {Call::Write(out), log_sum_exp.mutable_data_ptr<double>()},
      ExecutorOf(q)));
  return {out, log_sum_exp};
}

Tensor EmptyLiveOutput(const Tensor& q, const Tensor&, const Tensor&, IntArrayRef,
                       const OptionalTensor&, bool, IntArrayRef, const Tensor&) {
  CheckRank(q);
  return EmptyHeads(q);
}

Tensor LiveForward(const Tensor& q, const Tensor& k, const Tensor& v, IntArrayRef window,
                   const OptionalTensor& bias, bool shift, IntArrayRef dilation,
                   const Tensor& mask) {
  Call call(q, k, v, window, bias, shift, dilation, mask);
  call.inputs.skip_dead_queries = true;
  Tensor out = EmptyHeads(q);
  ThrowIfFailed(
      kernels::AttentionForward(call.spec, call.inputs, {Call::Write(out)}, ExecutorOf(q)));
  return out;
}

// The bias's gradient has no elements unless it is wanted.
Gradients EmptyGradients(const Tensor&, const Tensor&, const Tensor&, const Tensor& q,
                         const Tensor&, const Tensor&, IntArrayRef, const OptionalTensor& bias,
                         bool, IntArrayRef, const OptionalTensor&, bool want_bias) {
  TORCH_CHECK_VALUE(!want_bias || IsGiven(bias), "a bias gradient needs a bias");
  return {EmptyHeads(q), EmptyHeads(q), EmptyHeads(q),
          want_bias ? bias->new_empty_symint(bias->sym_sizes()) : q.new_empty({0})};
}

Gradients Backward(const Tensor& out_gradient, const Tensor& out, const Tensor& log_sum_exp,
                   const Tensor& q, const Tensor& k, const Tensor& v, IntArrayRef window,
                   const OptionalTensor& bias, bool shift, IntArrayRef dilation,
                   const OptionalTensor& mask, bool want_bias) {
  Call call(q, k, v, window, bias, shift, dilation, mask);
  CheckLike(log_sum_exp, "log_sum_exp", q, q.sizes().slice(0, 5), at::kDouble);
  const auto [dq, dk, dv, dbias] = EmptyGradients(out_gradient, out, log_sum_exp, q, k, v, window,
                                                  bias, shift, dilation, mask, want_bias);
  if (q.numel() == 0) return {dq, dk, dv, dbias.zero_()};
  const kernels::Executor executor = ExecutorOf(q);
  const Tensor workspace =
      Workspace(kernels::AttentionBackwardWorkspaceBytes(call.spec, executor), q);
  ThrowIfFailed(kernels::AttentionBackward(
      call.spec, call.inputs,
      {call.Read(out, "out"), static_cast<const double*>(call.Contiguous(log_sum_exp))},
      {call.Read(out_gradient, "the gradient"), Call::Write(dq), Call::Write(dk), Call::Write(dv),
       want_bias ? dbias.mutable_data_ptr() : nullptr},
      workspace.mutable_data_ptr(), executor));
  return {dq, dk, dv, dbias};
}

struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                               const Tensor& v, IntArrayRef window, const OptionalTensor& bias,
                               bool shift, IntArrayRef dilation, const OptionalTensor& mask) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [out, log_sum_exp] =
        Dispatch<Forward>(kForward, q, k, v, window, bias, shift, dilation, mask);
    context->save_for_backward(
        {out, log_sum_exp, q, k, v, bias.value_or(Tensor()), mask.value_or(Tensor())});
    context->saved_data["window"] = window;
    context->saved_data["shift"] = shift;
    context->saved_data["dilation"] = dilation;
    context->mark_non_differentiable({log_sum_exp});
    context->set_materialize_grads(false);
    return {out, log_sum_exp};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(8);
    const variable_list saved = context->get_saved_variables();
    const auto optional = [](const Tensor& t) { return t.defined() ? t : OptionalTensor(); };
    const bool want_bias = saved[5].defined() && context->needs_input_grad(3);
    const auto [dq, dk, dv, dbias] = Dispatch<Backward>(
        kBackward, gradients[0], saved[0], saved[1], saved[2], saved[3], saved[4],
        context->saved_data["window"].toIntVector(), optional(saved[5]),
        context->saved_data["shift"].toBool(), context->saved_data["dilation"].toIntVector(),
        optional(saved[6]), want_bias);
    return {dq, dk, dv, {}, want_bias ? dbias : Tensor(), {}, {}, {}};
  }
};

Outputs ForwardWithAutograd(const Tensor& q, const Tensor& k, const Tensor& v, IntArrayRef window,
                            const OptionalTensor& bias, bool shift, IntArrayRef dilation,
                            const OptionalTensor& mask) {
  const variable_list outputs =
      AttentionFunction::apply(q, k, v, window, bias, shift, dilation, mask);
  return {outputs[0], outputs[1]};
}

bool IsShift(std::string_view edge) {
  TORCH_CHECK_VALUE(edge == "shift" || edge == "cut", "edge is '", edge,
                    "'; it must be 'shift' or 'cut'");
  return edge == "shift";
}

Tensor LiveAttention(const Tensor& q, const Tensor& k, const Tensor& v, IntArrayRef window,
                     const OptionalTensor& bias, std::string_view edge, IntArrayRef dilation,
                     const OptionalTensor& mask) {
  TORCH_CHECK_VALUE(IsGiven(mask), "skipping dead queries needs a mask");
  return Dispatch<LiveForward>(kLiveForward, Autocast(q), Autocast(k), Autocast(v), window,
                               Widen(bias, q), IsShift(edge), dilation, *mask);
}

}  // namespace

Tensor NeighborhoodAttention3d(const Tensor& q, const Tensor& k, const Tensor& v,
                               IntArrayRef window, const OptionalTensor& bias,
                               std::string_view edge, IntArrayRef dilation,
                               const OptionalTensor& mask) {
  return std::get<0>(Dispatch<Forward>(kForward, Autocast(q), Autocast(k), Autocast(v), window,
                                       Widen(bias, q), IsShift(edge), dilation, mask));
}

TORCH_LIBRARY_FRAGMENT(stillvox, library) {
  library.def(
      "neighborhood_attention3d(Tensor q, Tensor k, Tensor v, int[] window, Tensor? bias, "
      "str edge, int[] dilation, Tensor? mask) -> Tensor",
      NeighborhoodAttention3d);
  library.def(
      "live_neighborhood_attention3d(Tensor q, Tensor k, Tensor v, int[] window, Tensor? bias, "
      "str edge, int[] dilation, Tensor? mask) -> Tensor",
      LiveAttention);
  library.def(
      "_neighborhood_attention3d_live_forward(Tensor q, Tensor k, Tensor v, int[] window, "
      "Tensor? bias, bool shift, int[] dilation, Tensor mask) -> Tensor");
  library.def(
      "_neighborhood_attention3d_forward(Tensor q, Tensor k, Tensor v, int[] window, Tensor? bias, "
      "bool shift, int[] dilation, Tensor? mask) -> (Tensor, Tensor)");
  library.def(
      "_neighborhood_attention3d_backward(Tensor out_gradient, Tensor out, Tensor log_sum_exp, "
      "Tensor q, Tensor k, Tensor v, int[] window, Tensor? bias, bool shift, int[] dilation, "
      "Tensor? mask, bool want_bias) -> (Tensor, Tensor, Tensor, Tensor)");
  RegisterPass(library, kForward, Forward, EmptyOutputs, ForwardWithAutograd);
  RegisterPass(library, kLiveForward, LiveForward, EmptyLiveOutput,
               torch::autograd::autogradNotImplementedFallback());
  RegisterPass(library, kBackward, Backward, EmptyGradients,
               torch::autograd::autogradNotImplementedFallback());
}

}  // namespace stillvox::ops
