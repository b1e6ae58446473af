CFLAGS = -O2 -fPIC -I$(VPATH)/../../include

prog: main.o libwork.so
	$(LINK.o) -o $@ main.o -L. -lwork -Wl,-rpath,'$$ORIGIN'

libwork.so: libwork.o
	$(LINK.o) -shared -o $@ $^
