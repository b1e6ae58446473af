<?php
// Makes a page of each file: splits it into words, counts them, builds a document, and queries that.

final class Word implements JsonSerializable
{
    public array $lines = [];

    public function __construct(public readonly string $text) {}

    public function jsonSerialize(): array
    {
        return ['title' => mb_convert_case($this->text, MB_CASE_TITLE), 'lines' => array_unique($this->lines)];
    }
}

function words(string $source): Generator
{
    foreach (explode("\n", $source) as $number => $line) {
        foreach (token_get_all('<?php ' . preg_replace('/[^\w ().,=]+/', ' ', $line)) as $token) {
            if (is_array($token) && ctype_alpha($token[1][0])) {
                yield $number => mb_strtolower($token[1]);
            }
        }
    }
}

function page(string $source): string
{
    $index = [];
    foreach (words($source) as $line => $text) {
        $word = $index[$text] ??= new Word($text);
        $word->lines[] = $line;
    }
    usort($index, fn (Word $a, Word $b) => [count($b->lines), $a->text] <=> [count($a->lines), $b->text]);
    $document = new DOMDocument();
    $list = $document->appendChild($document->createElement('ul'));
    foreach (json_decode(json_encode($index)) as $word) {
        $item = $list->appendChild($document->createElement('li', htmlspecialchars(mb_strimwidth($word->title, 0, 12))));
        $item->setAttribute('title', sprintf('%d: %s', count((array) $word->lines), implode(' ', (array) $word->lines)));
    }
    return $document->saveXML() . (new DOMXPath($document))->query('//li[contains(., "e")]')->length . serialize($index);
}

$hash = hash_init('crc32b');
for ($round = 0; $round < 6; $round++) {
    foreach (array_slice($argv, 1) as $file) {
        hash_update($hash, page(file_get_contents($file)));
    }
}
echo hash_final($hash), "\n";
