from packhorse.cli import main

main()
