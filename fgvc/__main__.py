from fgvc.classify.cli import main

main()
