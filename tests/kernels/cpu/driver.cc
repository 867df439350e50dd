// Runs the calls that remote.py sends, outside XLA: under a sanitizer, or on an emulated CPU.
// Each array has an allocation of exactly its size, which is aligned only as its items need.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "library.h"

using namespace tpullm;

int main(int, char** arguments) {
  if (!tpullm_start(arguments[1], 3)) return 1;
  std::cout << "ready" << std::endl;
  for (std::string kernel, names, settings; std::getline(std::cin, kernel);) {
    std::getline(std::getline(std::cin, names), settings);
    Size num_values, num_arrays, num_inputs;
    std::cin >> num_values >> num_arrays >> num_inputs;
    std::vector<double> values(num_values);
    std::string word;
    for (double& value : values) std::cin >> word, value = std::stod(word);  // a stream cannot read "inf"
    std::vector<Array> arrays(num_arrays);
    std::vector<std::vector<Size>> shapes(num_arrays);
    std::vector<std::vector<char>> memory(num_arrays);
    std::vector<Size> sizes(num_arrays);
    for (Size i = 0; i < num_arrays; ++i) {
      int dtype, rank, alias;
      std::cin >> dtype >> sizes[i] >> alias >> rank;
      shapes[i].resize(rank);
      for (Size& size : shapes[i]) std::cin >> size;
      memory[i].assign(4 + sizes[i], char(0xff));  // a result that is left unwritten is NaN
      arrays[i] = {memory[alias < 0 ? i : alias].data() + 4, Dtype(dtype), rank, shapes[i].data()};
    }
    std::cin.ignore();
    for (Size i = 0; i < num_inputs; ++i) std::cin.read(arrays[i].as<char>(), sizes[i]);
    try {
      run(kernel, Call(names, arrays.data(), num_arrays, settings, values.data(), num_values));
      std::cout << "\n";
      for (Size i = num_inputs; i < num_arrays; ++i) std::cout.write(arrays[i].as<char>(), sizes[i]);
    } catch (const std::exception& error) {
      std::cout << error.what() << "\n";
    }
    std::cout.flush();
  }
}
