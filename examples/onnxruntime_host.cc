// Runs a model that takes and gives float32[2] in ONNX Runtime, with tilefuse's plugin.
#include <onnxruntime_cxx_api.h>

#include <array>
#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: onnxruntime_host PLUGIN MODEL\n";
    return 2;
  }
  Ort::Env environment;
  environment.RegisterExecutionProviderLibrary("tilefuse", argv[1]);
  std::vector<Ort::ConstEpDevice> devices = environment.GetEpDevices();
  std::erase_if(devices,
                [](Ort::ConstEpDevice device) { return device.EpVendor() != std::string("tilefuse"); });
  Ort::SessionOptions options;
  options.AppendExecutionProvider_V2(environment, devices,
                                     std::unordered_map<std::string, std::string>{{"threads", "2"}});
  Ort::Session session(environment, argv[2], options);

  std::array<float, 2> x{-1, 2};
  const int64_t length = x.size();
  const Ort::MemoryInfo memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeCPU);
  const Ort::Value input = Ort::Value::CreateTensor(memory, x.data(), x.size(), &length, 1);
  const std::array names{"x", "y"};
  const std::vector<Ort::Value> outputs =
      session.Run(Ort::RunOptions(), &names.front(), &input, 1, &names.back(), 1);
  std::cout << outputs[0].GetTensorData<float>()[0] << ' ' << outputs[0].GetTensorData<float>()[1] << '\n';
} catch (const Ort::Exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
