from fgvc_bench.cli import main

main()
