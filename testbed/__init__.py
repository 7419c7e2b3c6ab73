"""Small models, their references and real engines, for the tests, the demo and the benchmarks."""
