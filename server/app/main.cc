#include "server/app/process.h"
#include "server/models/runtime/torch_runtime.h"

int main(int argc, char** argv) {
  stillvox::RunServerProcess(argc, argv, stillvox::NewTorchRuntime);
}
