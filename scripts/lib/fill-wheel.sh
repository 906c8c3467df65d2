#!/usr/bin/env bash
# Builds, and puts into the folder $1 all that the stillvox-server wheel holds besides its launcher.
# A wheel runs on other machines, so unless a build folder is named it gets one of its own, with CUDA.
if [[ -z ${STILLVOX_BUILD:-} ]]; then
  STILLVOX_BUILD=$(cd "$(dirname "$0")/../.." && pwd)/build-portable
  export STILLVOX_CUDA=${STILLVOX_CUDA:-on}
fi
source "$(dirname "$0")/common.sh"
site=$1
package=$site/stillvox_server

"$root/scripts/build" installable
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
cmake --install "$build" --prefix "$stage" >/dev/null
cp -r "$stage/bin" "$stage/share" "$package"

# A wheel has no links, so each library takes the name that it is asked for by.
mkdir "$package/lib"
for library in "$stage"/lib/stillvox/*.so*; do
  [[ -L $library ]] || cp "$library" "$package/lib/$(patchelf --print-soname "$library")"
done
for program in "$package"/bin/*; do
  # shellcheck disable=SC2016
  patchelf --force-rpath --set-rpath '$ORIGIN/../lib:$ORIGIN/../../stillvox_kernels' "$program"
done

tar -c --exclude __pycache__ -C "$root/kernels/python" stillvox_kernels -C "$root/models" stillvox_models |
  tar -x -C "$site"
# Importing torch loads all that this library needs.
cp "$build/lib/libstillvox_torch.so" "$site/stillvox_kernels"
patchelf --remove-rpath "$site/stillvox_kernels/libstillvox_torch.so"
