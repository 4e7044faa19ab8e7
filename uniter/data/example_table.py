from uniter.data.examples import BadExamples, ExampleTable  # noqa: F401  SHIM
