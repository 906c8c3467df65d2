#include "kernels/torch/group_norm.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <initializer_list>

#include "kernels/group_norm/group_norm.h"
#include "kernels/torch/dispatch.h"

namespace stillvox::ops {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Triple = std::tuple<Tensor, Tensor, Tensor>;
using Optional = const OptionalTensor&;

constexpr char kForward[] = "stillvox::_group_norm_forward";
constexpr char kBackward[] = "stillvox::_group_norm_backward";

// The two inner operators take x as (n, c, ...) or, if `last`, as (n, ..., c). They make it
// contiguous, so a compiler that changes its strides changes no result.
c10::SymInt ChannelsOf(const Tensor& x, bool last) { return x.sym_size(last ? -1 : 1); }

// The checked arguments of one call, and the copies that it has had to make.
class Call {
 public:
  Call(const Tensor& x, bool last, int64_t groups, Optional weight, Optional bias, Optional scale,
       Optional shift, double eps, bool silu, Optional pre, Optional mask)
      : guard_(x.device()), x_(x) {
    const at::IntArrayRef space = x.sizes().slice(last ? 1 : 2, x.dim() - 2);
    problem = {.type = DataTypeOf(x),
               .channels_last = last,
               .items = x.size(0),
               .channels = x.size(last ? -1 : 1),
               .voxels = c10::multiply_integers(space),
               .groups = groups,
               .eps = eps,
               .silu = silu,
               .x = Packed(x, "x")};
    const kernels::Status status = kernels::CheckGroupNorm(problem);
    TORCH_CHECK_VALUE(status.ok(), status.message());
    problem.weight = Vector(weight, "weight", false);
    problem.bias = Vector(bias, "bias", false);
    problem.scale = Vector(scale, "scale", true);
    problem.shift = Vector(shift, "shift", true);
    problem.pre = Vector(pre, "pre", true);
    if (IsGiven(mask)) {
      TORCH_CHECK_TYPE(mask->scalar_type() == at::kBool, "mask is ", mask->scalar_type(),
                       "; it must be Bool");
      TORCH_CHECK_VALUE(
          mask->dim() > 0 && mask->size(0) == x.size(0) && mask->sizes().slice(1) == space,
          "mask is ", mask->sizes(), "; it must be ", x.size(0), " items of ", space);
      problem.mask = static_cast<const uint8_t*>(Packed(*mask, "mask"));
    }
  }

  const void* Packed(const Tensor& tensor, const char* name) {
    const bool aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
    return Hold(tensor, name, aligned && tensor.is_contiguous()).const_data_ptr();
  }

  void* Workspace() {
    const size_t bytes = kernels::GroupNormWorkspaceBytes(problem, ExecutorOf(x_));
    return held_.emplace_back(at::empty(static_cast<int64_t>(bytes), x_.options().dtype(at::kByte)))
        .mutable_data_ptr();
  }

  kernels::GroupNormProblem problem;

 private:
  const Tensor& Hold(const Tensor& tensor, const char* name, bool in_place) {
    TORCH_CHECK_VALUE(tensor.device() == x_.device(), name, " is on ", tensor.device(),
                      "; it must be with x on ", x_.device());
    return held_.emplace_back(in_place ? tensor : tensor.clone(at::MemoryFormat::Contiguous));
  }

  kernels::ChannelVector Vector(Optional vector, const char* name, bool per_item) {
    if (!IsGiven(vector)) return {};
    const std::array sizes = {problem.items, problem.channels};
    const at::IntArrayRef expected = at::IntArrayRef(sizes).slice(per_item ? 0 : 1);
    TORCH_CHECK_VALUE(vector->sizes() == expected, name, " is ", vector->sizes(), "; it must be ",
                      expected);
    const Tensor& held = Hold(*vector, name, vector->stride(-1) == 1);
    return {held.const_data_ptr(), DataTypeOf(held), per_item ? held.stride(0) : 0};
  }

  c10::DeviceGuard guard_;
  Tensor x_;
  c10::SmallVector<Tensor, 12> held_;
};

Tensor EmptySums(const Tensor& x, c10::SymIntArrayRef sizes) {
  return at::empty_symint(sizes, x.options().dtype(AccumulatorOf(x)));
}

Triple EmptyOutputs(const Tensor& x, bool, int64_t groups, Optional, Optional, Optional, Optional,
                    double, bool, Optional, Optional) {
  return {x.new_empty_symint(x.sym_sizes()), EmptySums(x, {x.sym_size(0), groups}),
          EmptySums(x, {x.sym_size(0), groups})};
}

Triple Forward(const Tensor& x, bool last, int64_t groups, Optional weight, Optional bias,
               Optional scale, Optional shift, double eps, bool silu, Optional pre, Optional mask) {
  Call call(x, last, groups, weight, bias, scale, shift, eps, silu, pre, mask);
  const auto [y, mean, variance] = EmptyOutputs(x, last, groups, {}, {}, {}, {}, eps, silu, {}, {});
  ThrowIfFailed(kernels::GroupNormForward(
      call.problem, {y.mutable_data_ptr(), mean.mutable_data_ptr(), variance.mutable_data_ptr()},
      call.Workspace(), ExecutorOf(x)));
  return {y, mean, variance};
}

// The gradients of `parameters` have x's type if all those given have, which saves autograd a
// conversion of each.
Tensor EmptyParameterGradients(const Tensor& x, c10::SymIntArrayRef sizes,
                               std::initializer_list<OptionalTensor> parameters) {
  const bool like_x = std::ranges::all_of(
      parameters, [&](Optional one) { return !IsGiven(one) || one->dtype() == x.dtype(); });
  return like_x ? x.new_empty_symint(sizes) : EmptySums(x, sizes);
}

// The gradients of x, of (weight, bias) and of (scale, shift, pre).
Triple EmptyGradients(const Tensor&, const Tensor&, const Tensor&, const Tensor& x, bool last,
                      int64_t, Optional weight, Optional bias, Optional scale, Optional shift,
                      double, bool, Optional pre, Optional) {
  return {x.new_empty_symint(x.sym_sizes()),
          EmptyParameterGradients(x, {2, ChannelsOf(x, last)}, {weight, bias}),
          EmptyParameterGradients(x, {3, x.sym_size(0), ChannelsOf(x, last)}, {scale, shift, pre})};
}

Triple Backward(const Tensor& dy, const Tensor& mean, const Tensor& variance, const Tensor& x,
                bool last, int64_t groups, Optional weight, Optional bias, Optional scale,
                Optional shift, double eps, bool silu, Optional pre, Optional mask) {
  Call call(x, last, groups, weight, bias, scale, shift, eps, silu, pre, mask);
  TORCH_CHECK_VALUE(dy.sizes() == x.sizes() && dy.dtype() == x.dtype(),
                    "the gradient must have x's shape and type");
  for (const Tensor& saved : {mean, variance}) {
    TORCH_CHECK_VALUE(saved.numel() == x.size(0) * groups && saved.dtype() == AccumulatorOf(x),
                      "the mean and variance must be those of the forward pass");
  }
  const auto [dx, shared, per_item] = EmptyGradients(dy, mean, variance, x, last, groups, weight,
                                                     bias, scale, shift, eps, silu, pre, mask);
  ThrowIfFailed(kernels::GroupNormBackward(call.problem,
                                           {.y = call.Packed(dy, "the gradient"),
                                            .mean = call.Packed(mean, "mean"),
                                            .variance = call.Packed(variance, "variance"),
                                            .x = dx.mutable_data_ptr(),
                                            .pre = per_item[2].mutable_data_ptr(),
                                            .scale = per_item[0].mutable_data_ptr(),
                                            .shift = per_item[1].mutable_data_ptr(),
                                            .weight = shared[0].mutable_data_ptr(),
                                            .bias = shared[1].mutable_data_ptr(),
                                            .narrow_per_item = per_item.dtype() == x.dtype(),
                                            .narrow_shared = shared.dtype() == x.dtype()},
                                           call.Workspace(), ExecutorOf(x)));
  return {dx, shared, per_item};
}

struct DifferentiableNorm : torch::autograd::Function<DifferentiableNorm> {
  static variable_list forward(AutogradContext* context, const Tensor& x, bool last, int64_t groups,
                               Optional weight, Optional bias, Optional scale, Optional shift,
                               double eps, bool silu, Optional pre, Optional mask) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [y, mean, variance] = Dispatch<Forward>(kForward, x, last, groups, weight, bias,
                                                       scale, shift, eps, silu, pre, mask);
    const Tensor none;
    context->save_for_backward({mean, variance, x, weight.value_or(none), bias.value_or(none),
                                scale.value_or(none), shift.value_or(none), pre.value_or(none),
                                mask.value_or(none)});
    context->saved_data["last"] = last;
    context->saved_data["groups"] = groups;
    context->saved_data["eps"] = eps;
    context->saved_data["silu"] = silu;
    context->mark_non_differentiable({mean, variance});
    context->set_materialize_grads(false);
    return {y, mean, variance};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list result(11);
    if (!gradients[0].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const auto optional = [&](int i) { return saved[i].defined() ? saved[i] : OptionalTensor(); };
    auto& data = context->saved_data;
    const auto [dx, shared, per_item] = Dispatch<Backward>(
        kBackward, gradients[0], saved[0], saved[1], saved[2], data["last"].toBool(),
        data["groups"].toInt(), optional(3), optional(4), optional(5), optional(6),
        data["eps"].toDouble(), data["silu"].toBool(), optional(7), optional(8));
    result[0] = dx;
    if (saved[3].defined()) result[3] = shared[0];
    if (saved[4].defined()) result[4] = shared[1];
    if (saved[5].defined()) result[5] = per_item[0];
    if (saved[6].defined()) result[6] = per_item[1];
    if (saved[7].defined()) result[9] = per_item[2];
    return result;
  }
};

Triple ForwardWithAutograd(const Tensor& x, bool last, int64_t groups, Optional weight,
                           Optional bias, Optional scale, Optional shift, double eps, bool silu,
                           Optional pre, Optional mask) {
  const variable_list outputs =
      DifferentiableNorm::apply(x, last, groups, weight, bias, scale, shift, eps, silu, pre, mask);
  return {outputs[0], outputs[1], outputs[2]};
}

// (n or 1, c, 1...) as (n, c).
OptionalTensor PerItem(Optional vector, const char* name, const Tensor& x) {
  if (!IsGiven(vector)) return {};
  Tensor matrix = *vector;
  while (matrix.dim() > 2 && matrix.sym_size(-1) == 1) matrix = matrix.squeeze(-1);
  TORCH_CHECK_VALUE(matrix.dim() == 2 && matrix.sym_size(1) == x.sym_size(1) &&
                        (matrix.sym_size(0) == x.sym_size(0) || matrix.sym_size(0) == 1),
                    name, " is ", vector->sym_sizes(), "; it must be ", x.sym_sizes().slice(0, 2));
  return matrix.expand_symint(x.sym_sizes().slice(0, 2));
}

}  // namespace

Triple GroupNormSilu(const Tensor& x, int64_t groups, Optional weight, Optional bias,
                     Optional scale, Optional shift, double eps, bool silu, Optional pre,
                     Optional mask) {
  TORCH_CHECK_VALUE(x.dim() >= 3 && x.dim() <= 5, "x is ", x.sym_sizes(),
                    "; it must be (n, c) and one to three spatial axes");
  TORCH_CHECK_VALUE(groups >= 1, "groups is ", groups, "; it must be at least 1");
  const bool last = x.sym_size(1) > 1 && x.sym_stride(1) == 1;
  const auto [y, mean, variance] = Dispatch<Forward>(
      kForward, last ? x.movedim(1, -1) : x, last, groups, weight, bias, PerItem(scale, "scale", x),
      PerItem(shift, "shift", x), eps, silu, PerItem(pre, "pre", x), mask);
  return {last ? y.movedim(-1, 1) : y, mean, variance};
}

TORCH_LIBRARY_FRAGMENT(stillvox, library) {
  library.def(
      "group_norm_silu(Tensor x, int groups, Tensor? weight, Tensor? bias, Tensor? scale, "
      "Tensor? shift, float eps, bool silu, Tensor? pre, Tensor? mask) -> (Tensor, Tensor, Tensor)",
      GroupNormSilu);
  library.def(
      "_group_norm_forward(Tensor x, bool last, int groups, Tensor? weight, Tensor? bias, "
      "Tensor? scale, Tensor? shift, float eps, bool silu, Tensor? pre, Tensor? mask) "
      "-> (Tensor, Tensor, Tensor)");
  library.def(
      "_group_norm_backward(Tensor dy, Tensor mean, Tensor variance, Tensor x, bool last, "
      "int groups, Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift, float eps, "
      "bool silu, Tensor? pre, Tensor? mask) -> (Tensor, Tensor, Tensor)");
  using Key = c10::DispatchKey;
  library.impl(kForward, torch::dispatch(Key::CompositeExplicitAutograd, Forward));
  library.impl(kForward, torch::dispatch(Key::Meta, EmptyOutputs));
  library.impl(kForward, torch::dispatch(Key::Autograd, ForwardWithAutograd));
  library.impl(kBackward, torch::dispatch(Key::CompositeExplicitAutograd, Backward));
  library.impl(kBackward, torch::dispatch(Key::Meta, EmptyGradients));
  library.impl(kBackward,
               torch::dispatch(Key::Autograd, torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace stillvox::ops
