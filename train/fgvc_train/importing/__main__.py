from fgvc_train.importing.cli import main

main()
