# Everything needed to build and run Stillvox. scripts/setup installs it into .env.
name: stillvox
channels:
  - conda-forge
  - nodefaults
dependencies:
  - benchmark=1.9.5
  - buf=1.66.0
  - ccache=4.14
  - cli11=2.7.2
  - cmake=4.4.4
  - dcmtk=3.7.0
  - gtest=1.17.0
  - gxx_linux-64=14.4.0
  - isa-l=2.32.1
  - libgrpc=1.83.1
  - libpng=1.6.59
  - ninja=1.13.2
  - nlohmann_json=3.12.0
  - openjpeg=2.5.4
  - patchelf=0.17.2
  - pip=26.2.1
  - prometheus-cpp=1.3.0
  - pugixml=1.15
  - python=3.12.15
  - rapidcheck=2023.4.13
  - shellcheck=0.11.0
  - sysroot_linux-64=2.28
  - xxhash=0.8.3
  - zlib=1.3.2
  - pip:
      - nibabel==5.5.0
      - numpy==2.4.6
      - safetensors==0.8.0
      - torch==2.11.0
