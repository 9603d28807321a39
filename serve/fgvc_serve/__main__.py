from fgvc_serve.cli import main

main()
