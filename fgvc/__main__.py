from fgvc.folders.cli import main

main()
