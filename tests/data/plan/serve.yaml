model: tests/data/plan/moe
port: 8000
tensor-parallel-size: 2
data-parallel-size: 2
enable-expert-parallel: true
