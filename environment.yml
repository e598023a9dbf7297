# conda env create --file environment.yml && conda activate afa_d2
# conda takes the CUDA builds where it finds a driver. On a login node, set CONDA_OVERRIDE_CUDA=12.9.
name: afa_d2
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.10
  - detectron2 ==0.6
  - pytorch >=2.7
  - pip
  - pip:
      - --editable .[export]
