# Prints a Java program with some classes, which differ with the seed.
BEGIN {
    body[0] = "IntStream.range(0, n).boxed().collect(Collectors.groupingBy(i -> i %% %d)).size()"
    body[1] = "Stream.iterate(\"x\", s -> s + %d).limit(n %% 40).map(String::hashCode).reduce(0, Integer::sum)"
    body[2] = "switch (n %% %d) { case 0 -> n; case 1, 2 -> String.format(\"%%x\", n).length(); default -> -n; }"
    body[3] = "new TreeSet<>(List.of(n, %d, n * n)).stream().sorted(Comparator.reverseOrder()).findFirst().orElse(0)"
    body[4] = "Optional.of(n).filter(i -> i > %d).map(i -> new int[i].length).orElseGet(() -> name.length())"
    print "import java.util.*; import java.util.function.*; import java.util.stream.*;"
    for (i = 0; i < classes; i++) {
        printf "record Step%d(String name) implements IntUnaryOperator {\n", i
        printf "    public int applyAsInt(int n) { return " body[i * seed % 5] "; }\n}\n", i + seed
    }
    print "public class Main { public static void main(String[] words) { long sum = 0;"
    for (i = 0; i < classes; i++) printf "    sum += IntStream.range(0, 300).map(new Step%d(\"s\")).sum();\n", i
    print "    System.out.println(sum); } }"
}
