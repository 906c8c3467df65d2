// The kinds of model that the server knows. docs/architecture.md says how to add one.
#ifndef STILLVOX_SERVER_MODELS_KINDS_H_
#define STILLVOX_SERVER_MODELS_KINDS_H_

#include <variant>

#include "server/models/adaptive_unet/kind.h"
#include "server/models/imported/kinds.h"
#include "server/models/residual_unet/kind.h"

namespace stillvox {

// Each holds what a manifest says of one model of its kind, sees no torch, and has:
//
//   static constexpr std::string_view kArchitecture;  // as the manifest names it
//   static constexpr std::string_view kWeightsFile;
//   // Reads the kind's own fields, and sets the signature and the tiling. Errors are Field's.
//   static Kind Read(const Field& root, ModelInfo& info);
//   // Errors are torch's exceptions.
//   std::unique_ptr<Replica> Load(const ModelSource& source) const;
using ModelKind =
    std::variant<adaptive_unet::Kind, residual_unet::Kind, imported::DiffusionUNetKind,
                 imported::TorchScriptKind, imported::AotInductorKind>;

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_KINDS_H_
