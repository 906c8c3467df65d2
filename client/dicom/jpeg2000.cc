#include "client/dicom/jpeg2000.h"

#include <openjpeg.h>

#include <algorithm>
#include <memory>

#include "client/library/errors.h"

namespace stillvox::client::dicom {
namespace {

constexpr std::string_view kCodeStream = "\xFF\x4F\xFF\x51";
constexpr std::string_view kJp2File("\0\0\0\x0CjP  ", 8);

struct Source {
  std::string_view bytes;
  size_t at = 0;
};

OPJ_SIZE_T Read(void* buffer, OPJ_SIZE_T count, void* context) {
  Source& source = *static_cast<Source*>(context);
  if (source.at >= source.bytes.size()) return static_cast<OPJ_SIZE_T>(-1);
  count = source.bytes.copy(static_cast<char*>(buffer), count, source.at);
  source.at += count;
  return count;
}

OPJ_OFF_T Skip(OPJ_OFF_T count, void* context) {
  static_cast<Source*>(context)->at += count;
  return count;
}

OPJ_BOOL Seek(OPJ_OFF_T offset, void* context) {
  static_cast<Source*>(context)->at = offset;
  return OPJ_TRUE;
}

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

}  // namespace

bool StartsJpeg2000(std::string_view bytes) {
  return bytes.starts_with(kCodeStream) || bytes.starts_with(kJp2File);
}

absl::Status DecodeJpeg2000(std::string_view bytes, size_t columns, std::span<uint16_t> pixels) {
  constexpr size_t kBufferBytes = 1 << 16;
  Source source{bytes};
  const Owned<opj_stream_t> stream(opj_stream_create(kBufferBytes, OPJ_TRUE), opj_stream_destroy);
  opj_stream_set_user_data(stream.get(), &source, nullptr);
  opj_stream_set_user_data_length(stream.get(), bytes.size());
  opj_stream_set_read_function(stream.get(), Read);
  opj_stream_set_skip_function(stream.get(), Skip);
  opj_stream_set_seek_function(stream.get(), Seek);

  const Owned<opj_codec_t> codec(
      opj_create_decompress(bytes.starts_with(kJp2File) ? OPJ_CODEC_JP2 : OPJ_CODEC_J2K),
      opj_destroy_codec);
  opj_dparameters_t parameters;
  opj_set_default_decoder_parameters(&parameters);
  opj_image_t* header = nullptr;
  const bool opened = opj_setup_decoder(codec.get(), &parameters) != 0 &&
                      opj_read_header(stream.get(), codec.get(), &header) != 0;
  const Owned<opj_image_t> image(header, opj_image_destroy);
  const auto fits = [&] {
    return image->numcomps == 1 && image->comps->w == columns &&
           image->comps->h == pixels.size() / columns;
  };
  if (opened && !fits()) return Invalid("its JPEG 2000 image is not of the size that it claims");
  if (!opened || opj_decode(codec.get(), stream.get(), image.get()) == 0 ||
      opj_end_decompress(codec.get(), stream.get()) == 0 || !fits() ||
      image->comps->data == nullptr) {
    return Invalid("its JPEG 2000 data cannot be decoded");
  }
  std::ranges::transform(std::span(image->comps->data, pixels.size()), pixels.begin(),
                         [](int32_t value) { return static_cast<uint16_t>(value); });
  return absl::OkStatus();
}

}  // namespace stillvox::client::dicom
