from kacflow.cli.main import main

main()
