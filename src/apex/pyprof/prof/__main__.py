from apex.pyprof.prof.prof import main

if __name__ == "__main__":
    main()
