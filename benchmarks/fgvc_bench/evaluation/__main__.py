from fgvc_bench.evaluation.cli import main

main()
