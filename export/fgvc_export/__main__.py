from fgvc_export.cli import main

main()
