#include "client/dicom/toolkit.h"

#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/dicom/private_tags.h"
#include "dcmtk/dcmdata/dcdicent.h"
#include "dcmtk/dcmdata/dcdict.h"
#include "dcmtk/dcmdata/dcobject.h"
#include "dcmtk/dcmdata/dcrledrg.h"
#include "dcmtk/dcmjpeg/djdecode.h"
#include "dcmtk/dcmjpls/djdecode.h"
#include "dcmtk/oflog/appender.h"
#include "dcmtk/oflog/oflog.h"
#include "dcmtk/oflog/spi/logevent.h"

namespace stillvox::client::dicom {
namespace {

namespace logging = dcmtk::log4cplus;

thread_local std::string jpeg_complaint;

class JpegListener : public logging::Appender {
 public:
  ~JpegListener() override { destructorImpl(); }
  void close() override {}

 private:
  void append(const logging::spi::InternalLoggingEvent& event) override {
    const std::string_view message = event.getMessage().c_str();
    // Some encoders leave a byte or two of padding before the end marker.
    if (message.starts_with("Corrupt JPEG data") && !absl::StrContains(message, " 1 extraneous") &&
        !absl::StrContains(message, " 2 extraneous")) {
      jpeg_complaint = message;
    }
  }
};

}  // namespace

std::string TakeJpegComplaint() { return std::exchange(jpeg_complaint, ""); }

absl::Status InitialiseToolkit() {
  OFLog::configure(OFLogger::OFF_LOG_LEVEL);
  logging::Logger jpeg = logging::Logger::getInstance("dcmtk.dcmjpeg");
  jpeg.setAdditivity(false);
  jpeg.setLogLevel(logging::WARN_LOG_LEVEL);
  jpeg.addAppender(logging::SharedAppenderPtr(new JpegListener));
  std::error_code ignored;
  const std::string path =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path().parent_path() /
      "share/stillvox/dicom.dic";
  // DCMTK would first read the dictionaries that this variable names, or those where it was built.
  setenv(DCM_DICT_ENVIRONMENT_VARIABLE, "/dev/null", 1);
  DcmDataDictionary& dictionary = dcmDataDict.wrlock();
  const bool loaded = dictionary.loadDictionary(path.c_str());
  for (const PrivateTag& tag : kPrivateTags) {
    dictionary.addEntry(new DcmDictEntry(tag.group, tag.element & 0xFF, tag.vr, "Private", 1,
                                         DcmVariableVM, "private", OFFalse, tag.creator));
  }
  dcmDataDict.wrunlock();
  unsetenv(DCM_DICT_ENVIRONMENT_VARIABLE);
  if (!loaded) {
    return absl::NotFoundError(absl::StrCat("cannot read the DICOM data dictionary ", path));
  }
  // An archive that did not know an attribute has stored it as UN.
  dcmEnableUnknownVRConversion.set(OFTrue);
  DcmRLEDecoderRegistration::registerCodecs();
  DJDecoderRegistration::registerCodecs();
  DJLSDecoderRegistration::registerCodecs();
  return absl::OkStatus();
}

}  // namespace stillvox::client::dicom
