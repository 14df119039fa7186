from streamfit.cli.main import main

main()
