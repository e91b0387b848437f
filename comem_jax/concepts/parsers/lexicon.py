"""The English the parser knows in advance. Every list here is model-labelled.

There is no list of entities: a word that nothing here explains is taken to be a noun. The few
nouns that do appear are exceptions to the spelling rules in `words.py`.
"""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _pairs(text: str) -> dict[str, str]:
    """Reads "mice:mouse geese:goose" as a mapping."""
    return dict(pair.split(":") for pair in text.split())


def _phrases(text: str) -> list[str]:
    """Reads "beside next_to" as two phrases."""
    return [phrase.replace("_", " ") for phrase in text.split()]


def _meanings(text: str) -> dict[str, str]:
    """Maps each phrase to the name of its group. A group is written "near: beside next_to"."""
    groups = re.findall(r"^ {4}([a-z ]*):(.*(?:\n {8}.*)*)", text, re.MULTILINE)
    return {phrase: name for name, listed in groups for phrase in _phrases(listed)}


# Closed classes. Phrases are written without determiners: "to left of" is "to the left of".

DETERMINERS = _words("""
    a an the this these those his her its their my your our some any each every both all another
    other several many much few more most such same various multiple numerous zero one two three
    four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand dozen
    first second third fourth fifth either
""")
PRONOUNS = _words("""
    i you he she it we they me him them us itself himself herself themselves someone somebody
    something anyone anything everyone everything others ones mine hers theirs
""")
COPULAS = _phrases("""
    am is are was were be been being 're 'm seem seems appear appears become becomes made_of
    made_from made_out_of made_up_of
""")
CONJUNCTIONS = _words("and or but nor & + /")
RELATIVES = _words("that which who whom whose")
CLAUSE_BREAKS = _words(". ; ! ? while whilst as when where because if although though whereas")
COMMAS = _words(", : ( ) [ ] | -")
NEGATIONS = _words("no not non without never neither cannot n't")

# Words that name nothing in the picture: adverbs, auxiliaries, quantities and framing.
FILLERS = _phrases("""
    very quite rather too so just only also almost even still really fairly well then there here
    now again always often ever yet else than together apart away back_and_forth forward ahead
    somewhat maybe perhaps about how what why etc alone outdoors indoors upside_down side_by_side
    can could may might must shall should will would do does did done 'll 've 'd get gets getting
    got go goes going come comes coming try tries trying made see seen shown located situated
    placed arranged distributed colour colours coloured shaped sized like_to such_as close_up
    lot_of lots_of number_of large_number_of couple_of pair_of pairs_of group_of groups_of bunch_of
    set_of pack_of piece_of pieces_of kind_of kinds_of sort_of type_of types_of variety_of
    plenty_of row_of rows_of series_of dozens_of hundreds_of photo_of photograph_of picture_of
    image_of view_of close_up_of closeup_of o'clock doing
""")

# Prepositions, by relation. The last group says nothing that the schema has a name for.
PREPOSITIONS = _meanings("""
    on: on onto upon atop on_top_of on_to up down covering
    in: in into inside within inside_of among amongst amid in_middle_of in_centre_of throughout
    under: under below beneath underneath at_bottom_of
    above: above over at_top_of
    near: near nearby beside besides by at next_to close_to near_to adjacent_to against along
        alongside outside outside_of opposite past on_side_of on_sides_of in_sides_of at_side_of
        along_side along_sides_of by_side_of at_edge_of on_edge_of
    left of: left_of to_left_of on_left_of on_left_side_of
    right of: right_of to_right_of on_right_of on_right_side_of
    behind: behind beyond in_back_of at_back_of
    in front of: in_front_of infront_of ahead_of before
    with: with along_with has have had having contain contains containing include includes including
        featuring full_of filled_with consists_of composed_of
    around: around surround surrounds surrounding encircle encircles encircling enclosing
    between: between in_between
    through: through thru across via
    towards: to toward towards
    from: from off off_of out out_of
    of: of
    wearing: dressed_in clad_in
    : for like during after until since per except despite
""")

# "A surrounded by B" says that B is around A.
PASSIVES = _meanings("""
    around: surrounded_by surrounded_with encircled_by enclosed_by ringed_by
    holding: held_by
    carrying: carried_by
    riding: ridden_by
    wearing: worn_by
    chasing: chased_by followed_by
    watching: watched_by
""")

# Adjectives, by the relation that ties each to its noun.
ADJECTIVES = _meanings("""
    colour: red orange yellow green blue purple pink brown black white grey beige tan cream ivory
        gold silver bronze maroon burgundy crimson scarlet magenta violet indigo lavender lilac
        mauve navy teal turquoise cyan aqua olive lime khaki peach coral mustard charcoal amber
        taupe blond multicoloured colourful neon pastel
    material: wood metal steel iron copper brass aluminium chrome plastic rubber glass stone brick
        concrete cement asphalt marble granite ceramic porcelain clay paper cardboard leather suede
        cotton wool silk satin velvet linen denim nylon polyester fleece canvas lace wicker straw
        bamboo jute
    size: big large huge giant enormous massive vast small little tiny miniature mini medium tall
        short long wide broad narrow thick thin slim skinny fat high low deep shallow
    state: young old new elderly modern ancient vintage antique male female unisex wet dry hot cold
        warm cool clean dirty clear bright dark light pale dull shiny glossy matte transparent
        translucent opaque smooth rough coarse fine soft hard sharp blunt flat round oval straight
        curly wavy bumpy lumpy fuzzy furry hairy fluffy silky sticky slimy bubbly foamy lacy grainy
        gritty spotty spiky wrinkly rusty dusty muddy sandy rocky grassy leafy woody snowy icy sunny
        cloudy rainy foggy windy shady hilly dense sparse lush bare barren empty full open busy
        quiet calm happy sad angry sleepy tired pretty beautiful ugly cute nice good bad great heavy
        loose tight solid hollow plain simple complex intricate delicate ornate fancy elegant neat
        messy regular irregular random uneven uniform abstract natural artificial casual formal
        classic vertical horizontal diagonal parallel upright steep different similar single double
        main central urban rural wild fresh ripe raw dead alive asleep bald naked barefoot rigid
        stiff firm strong weak fast slow vibrant vivid rich crisp rustic organic broken frozen woven
        torn worn sewn knit built grown drawn hidden fallen bent lit unique left right upper lower
        inner outer indoor outdoor orderly ready plaid floral acoustic airy blurry scaly bouncy
        fragile lightweight crystalline multi thrown equal lone
""")

# Adjectives that are nouns when they end a phrase that has a determiner: "an orange", "a glass".
ALSO_NOUNS = _words("""
    orange olive lime peach coral cream light giant oval plain uniform male female wood iron glass
    stone brick marble paper canvas straw
""")

# Before a colour these only shade it: "light blue" is blue, and says nothing about weight.
SHADES = _words("light dark pale deep bright medium off hot")

# Verbs whose plain forms need telling from nouns. Any other verb is known by its "-ing".
VERBS = _words("""
    approach balance bark bend bite blow bounce bow carry catch chase cheer chew clap climb cook
    crawl cross crouch cry cut dance dig dive drag draw drink drive drop eat enjoy enter fall feed
    fetch fight float flow fly follow gather gaze give glide grab grin grip grow hang help hike hit
    hold hop hug jog juggle jump kick kiss kneel laugh lay lean leap lick lie lift listen look make
    move pass perform play point pose prepare pull push put race raise reach read relax rest ride
    roll run sail shake sing sit skate ski sleep slide smile smoke sniff speak spin splash stand
    stare stop stretch surf swim swing take talk throw toss touch travel trot turn use wade wait
    walk wash watch wave wear work wrestle write connect cover divide separate span
""")
IRREGULAR_PASTS = _pairs("""
    ate:eat blew:blow caught:catch drank:drink drove:drive fell:fall flew:fly fought:fight
    held:hold hung:hang ran:run rode:ride sang:sing sat:sit slept:sleep stood:stand swam:swim
    threw:throw took:take wore:wear
""")

# Verbs, with any preposition that they need, by the relation to their object.
INTERACTIONS = _meanings("""
    wearing: wearing
    holding: holding holding_up holding_onto holding_on_to gripping grabbing clutching
    riding: riding riding_on driving
    carrying: carrying hauling
    playing: playing playing_with
    watching: watching looking_at staring_at gazing_at
    eating: eating chewing chewing_on
    chasing: chasing chasing_after running_after following
""")
OTHER_INTERACTION = "interacting with"

# Exceptions to the spelling rules.

SPELLINGS = _pairs("""
    gray:grey color:colour colors:colours colored:coloured colorful:colourful center:centre
    multicolored:multicoloured multicolor:multicoloured multicolour:multicoloured golden:gold
    silvery:silver blonde:blond wooden:wood metallic:metal woolen:wool woollen:wool
    aluminum:aluminium chequered:checkered tshirt:t-shirt tshirts:t-shirts reddish:red
    grays:greys centers:centres fiber:fibre fibers:fibres harbor:harbour bigger:big
    larger:large smaller:small taller:tall older:old younger:young
""")
IRREGULAR_PLURALS = _pairs("""
    men:man women:woman children:child people:person feet:foot teeth:tooth mice:mouse geese:goose
    oxen:ox leaves:leaf knives:knife wives:wife wolves:wolf shelves:shelf scarves:scarf calves:calf
    halves:half loaves:loaf hooves:hoof elves:elf cacti:cactus buses:bus gases:gas lenses:lens
    tomatoes:tomato potatoes:potato heroes:hero volcanoes:volcano mangoes:mango skis:ski taxis:taxi
    bikinis:bikini menus:menu cookies:cookie movies:movie hoodies:hoodie beanies:beanie
    collies:collie goalies:goalie zombies:zombie brownies:brownie moustaches:moustache
    mustaches:mustache
""")
NOT_PLURALS = _words("""
    jeans shorts pants trousers leggings tights pyjamas pajamas overalls glasses sunglasses
    goggles scissors pliers binoculars clothes series species news lens canvas atlas christmas
    chaos cosmos rhinoceros gymnastics
""")
NOT_PARTICIPLES = _words("""
    building ceiling clothing railing awning earring morning evening wedding pudding dumpling
    duckling sibling seedling lightning icing legging stocking viking speed breed tweed seaweed
    steed moped
""")
NOT_ADJECTIVES = _words("material memorial aerial binocular locomotive detective handful")
